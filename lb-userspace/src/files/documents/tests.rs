use serde_json::json;

use super::*;

fn values(bytes: impl AsRef<[u8]>) -> Vec<Value> {
    let mut found = Vec::new();
    parse(bytes.as_ref(), |document| found.push(document.value)).unwrap();
    found
}

fn error(bytes: impl AsRef<[u8]>) -> String {
    format!("{:#}", parse(bytes.as_ref(), drop).unwrap_err())
}

#[test]
fn every_way_of_saving_two_objects_reads_the_same() {
    let plain = "kind: A\nport: 80\n---\nkind: A\nport: 81\n";
    let wide = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let forms: Vec<Vec<u8>> = vec![
        plain.into(),
        format!("\u{feff}{plain}").into(),
        plain.replace('\n', "\r\n").into(),
        plain.replace('\n', "\r").into(),
        wide(u16::to_le_bytes),
        wide(u16::to_be_bytes),
        format!("---\n# nothing\n---\n{plain}...\n---\n").into(),
        "kind: A\nport: 80\n---\n\u{feff}kind: A\nport: 81".into(),
        "items:\n- {kind: A, port: 80}\n- {kind: A, port: 81}\nkind: List\n".into(),
        "items:\n- {port: 80}\n- {port: 81}\nkind: AList\n".into(),
        "- &a {kind: A, port: 80}\n- {<<: *a, port: 81}\n".into(),
        "{\"kind\":\"A\",\"port\":80}\n{\n\t\"kind\": \"A\",\n\t\"port\": 81\n}".into(),
        r#"[{"kind":"A","port":80},{"kind":"A","port":81}]"#.into(),
        r#"{"items":[{"port":80},{"port":81}],"kind":"AList"}"#.into(),
        "{\"kind\":\"A\",\"port\":80,}\n---\n{\"kind\":\"A\",\"port\":81}".into(),
    ];
    for form in forms {
        let want = [json!({"kind": "A", "port": 80}), json!({"kind": "A", "port": 81})];
        assert_eq!(values(&form), want, "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn nothing_is_no_documents() {
    for text in ["", "\n", "---\n---\n", "# a comment", "kind: List\nitems: []", r#"{"kind":"List","items":null}"#] {
        assert_eq!(values(text), [] as [Value; 0], "{text:?}");
    }
}

#[test]
fn scalars_keep_their_spelling() {
    let read = values(
        "a: [off, no, True, ~, 010, 1.10, 1.5, -3, '7', !!str 8, 1e3, 0x1F, 1_0, .inf, é, +5, 10.0.0.1, 2024-01-02]",
    );
    let want = json!([
        "off",
        "no",
        true,
        null,
        "010",
        "1.10",
        1.5,
        -3,
        "7",
        "8",
        "1e3",
        "0x1F",
        "1_0",
        ".inf",
        "é",
        "+5",
        "10.0.0.1",
        "2024-01-02"
    ]);
    assert_eq!(read[0]["a"], want);
}

#[test]
fn documents_know_their_lines() {
    for text in ["a: 1\n---\nitems:\n- b: 2\n", "{\"a\":1}\n{\"items\":\n[\n{\"b\":2}]}"] {
        let mut lines = Vec::new();
        parse(text.as_bytes(), |document| lines.push(document.line)).unwrap();
        assert_eq!(lines, [1, 4]);
    }
}

#[test]
fn errors_name_the_line_and_the_cause() {
    assert_eq!(
        error("kind: A\nkind: B\n"),
        "line 2: the key \"kind\" is given twice; remove one, or put --- between two documents"
    );
    assert_eq!(error("\n{\"a\":1,\n\"a\":2}"), "line 3: the key \"a\" is given twice; remove one");
    assert_eq!(error(b"a: 1\nb: caf\xe9"), "line 2: this is not UTF-8 text; save the file as UTF-8");
    assert!(error("a: 1\n\0b: 2").starts_with("line 2: there is a NUL byte"));
    assert!(error("a: 1\nb: c: d\n").starts_with("line 2, column "));
    assert!(error("a:\u{a0}1\nb: 2\n").ends_with("line 1 has a no-break space: type a plain one"));
    assert!(error("a:\n\tb: 2\n").ends_with("indent line 2 with spaces, not tabs"));
    assert!(error("```yaml\na: 1\n```").ends_with("remove the Markdown fence on line 1"));
    assert!(error("// note\n{\n\"a\": 1}").ends_with("start the comment on line 1 with #, not //"));
    assert!(error("a: {{ .Values.a }}").contains("render it first"));
}

#[test]
fn limits_are_enforced() {
    let nested = |key: &str, depth: usize| format!("{{{key}: {}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1));
    for key in ["a", "\"a\""] {
        assert_eq!(values(nested(key, MAX_DEPTH)).len(), 1);
        assert!(error(nested(key, MAX_DEPTH + 1)).contains("limit of 64"));
        assert!(error(nested(key, 100_000)).contains("limit"));
    }

    let levels = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}, *a{0}]\n", n - 1));
    assert!(error(format!("a0: &a0 x\n{}", levels.collect::<String>())).contains("aliases expand"));
    assert!(error(format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(1000))).contains("aliases expand"));
    assert_eq!(values("a: [1, 2]\n---\n".repeat(2000)).len(), 2000);

    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(2049).unwrap();
    assert!(read_file(file.path(), 2048).unwrap_err().to_string().contains("larger than the limit of 2 KiB"));
}

#[test]
fn too_many_documents_or_values_are_refused_before_any_is_built() {
    let refusal = |text: String| format!("{:#}", parse(text.as_bytes(), |_| panic!("one was built")).unwrap_err());
    let (items, values) = (MAX_DOCUMENTS + 1, MAX_VALUES);
    for text in [format!("[{}0]", "0,".repeat(items)), "- a\n".repeat(items), "---\n".repeat(items)] {
        assert!(refusal(text).contains("limit of 1000000"));
    }
    for text in [format!("{{\"a\": [{}0]}}", "0,".repeat(values)), format!("a: [{}b]", "b,".repeat(2 * values))] {
        assert!(refusal(text).contains("limit of 500000"));
    }
}
