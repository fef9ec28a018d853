//! What is stored in pinned maps or sent between nodes, in literal numbers.
//!
//! A running node holds these, so a failure here is never mended by changing the number. It calls for a new layout.

/// Asserts a type's size, and the offsets of its fields.
macro_rules! assert_layout {
    ($type:ty, $size:literal $(, $field:ident: $offset:literal)* $(,)?) => {
        assert_eq!(size_of::<$type>(), $size, "the size of {}", stringify!($type));
        $(assert_eq!(std::mem::offset_of!($type, $field), $offset, "{}.{}", stringify!($type), stringify!($field));)*
    };
}

mod hashes;
mod layout_2;
mod plan_1;
mod state_1;
mod wire;
