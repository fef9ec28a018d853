//! Cuts the API server's answers into objects as the bytes arrive, so that no whole page is ever held.

/// Finds the items of a JSON list object: the objects directly inside its top-level array.
#[derive(Default)]
pub(super) struct ListSplitter {
    /// The list without its items.
    envelope: Vec<u8>,
    /// The start of an item that the last chunk left unfinished.
    partial: Vec<u8>,
    depth: usize,
    in_items: bool,
    in_string: bool,
    escaped: bool,
}

/// Inside the list object and its array.
const ITEM_DEPTH: usize = 2;

impl ListSplitter {
    pub fn push(&mut self, chunk: &[u8], mut item: impl FnMut(&[u8])) {
        let (mut start, mut at) = (0, 0);
        while at < chunk.len() {
            if self.in_string {
                at += self.skip_string(&chunk[at..]);
                continue;
            }
            match chunk[at] {
                b'"' => self.in_string = true,
                open @ (b'{' | b'[') => {
                    self.depth += 1;
                    if self.depth == ITEM_DEPTH && open == b'[' {
                        self.in_items = true;
                        self.envelope.extend_from_slice(&chunk[start..=at]);
                    } else if self.in_items && self.depth == ITEM_DEPTH + 1 {
                        start = at;
                    }
                }
                b'}' | b']' => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.in_items && self.depth < ITEM_DEPTH {
                        self.in_items = false;
                        start = at;
                    } else if self.in_items && self.depth == ITEM_DEPTH {
                        finish(&mut self.partial, &chunk[start..=at], &mut item);
                    }
                }
                _ => {}
            }
            at += 1;
        }
        if !self.in_items {
            self.envelope.extend_from_slice(&chunk[start..]);
        } else if self.depth > ITEM_DEPTH {
            self.partial.extend_from_slice(&chunk[start..]);
        }
    }

    /// Returns how many bytes belong to the string that is open.
    fn skip_string(&mut self, bytes: &[u8]) -> usize {
        if std::mem::take(&mut self.escaped) {
            return 1;
        }
        let Some(at) = bytes.iter().position(|&byte| byte == b'"' || byte == b'\\') else { return bytes.len() };
        self.escaped = bytes[at] == b'\\';
        self.in_string = self.escaped;
        at + 1
    }

    /// The list with its array emptied. It is valid JSON only if the list was whole.
    pub fn into_envelope(self) -> Vec<u8> {
        self.envelope
    }
}

/// Finds the events of a watch, which come one to a line.
#[derive(Default)]
pub(super) struct LineSplitter {
    partial: Vec<u8>,
}

impl LineSplitter {
    pub fn push(&mut self, chunk: &[u8], mut line: impl FnMut(&[u8])) {
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            if piece.ends_with(b"\n") {
                finish(&mut self.partial, piece, &mut line);
            } else {
                self.partial.extend_from_slice(piece);
            }
        }
    }
}

fn finish(partial: &mut Vec<u8>, end: &[u8], whole: &mut impl FnMut(&[u8])) {
    if partial.is_empty() {
        whole(end);
    } else {
        partial.extend_from_slice(end);
        whole(partial);
        partial.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_splits_the_same_wherever_its_chunks_end() {
        let items = [r#"{"a":"}]\"\\","b":[{},[1]]}"#, "{}", r#"{"c":"é{"}"#];
        let list = format!(r#"{{"kind":"[","items":[{}],"metadata":{{"continue":"x"}}}}"#, items.join(" , "));
        for size in 1..=list.len() {
            let (mut splitter, mut found) = (ListSplitter::default(), Vec::new());
            for chunk in list.as_bytes().chunks(size) {
                splitter.push(chunk, |item| found.push(String::from_utf8(item.to_vec()).unwrap()));
            }
            assert_eq!(found, items, "chunks of {size}");
            assert_eq!(splitter.into_envelope(), br#"{"kind":"[","items":[],"metadata":{"continue":"x"}}"#);
        }
    }

    #[test]
    fn an_unfinished_line_is_held_back() {
        for size in 1..12 {
            let (mut splitter, mut found) = (LineSplitter::default(), Vec::new());
            for chunk in b"one\ntwo\nthr".chunks(size) {
                splitter.push(chunk, |line| found.push(line.to_vec()));
            }
            assert_eq!(found, [b"one\n", b"two\n"]);
        }
    }
}
