//! The API server's answers. Where their chunks end changes nothing.

#![no_main]

#[path = "../../lb-userspace/src/kube/split.rs"]
mod split;

use split::{LineSplitter, ListSplitter};

fn pieces(bytes: &[u8], size: usize) -> [Vec<Vec<u8>>; 3] {
    let (mut list, mut watch) = (ListSplitter::default(), LineSplitter::default());
    let (mut items, mut lines) = (Vec::new(), Vec::new());
    for chunk in bytes.chunks(size) {
        list.push(chunk, |item| items.push(item.to_vec()));
        watch.push(chunk, |line| lines.push(line.to_vec()));
    }
    [items, lines, vec![list.into_envelope()]]
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&size, bytes)) = bytes.split_first() {
        assert_eq!(pieces(bytes, usize::from(size % 16) + 1), pieces(bytes, usize::MAX));
    }
});
