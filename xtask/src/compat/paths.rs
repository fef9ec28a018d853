//! Every public path of a library, as statements that compile only while the path exists.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// A statement for each item, field, variant and method of the library that rustdoc's JSON describes.
pub fn uses(library: &Value) -> Result<Vec<String>> {
    let mut walk = Walk { index: &library["index"], statements: Vec::new() };
    let root = walk.item(&library["root"]).context("rustdoc's JSON has no root module")?;
    walk.members(root, name(root));
    ensure!(!walk.statements.is_empty(), "rustdoc's JSON has no public item");
    Ok(walk.statements)
}

/// Each statement gets a function, so that the compiler reports each by itself.
pub fn program(statements: &[String]) -> String {
    let functions =
        statements.iter().enumerate().map(|(number, statement)| format!("fn f{number}() {{ {statement} }}\n"));
    format!("#![allow(warnings)]\nfn main() {{}}\nfn any<T>() -> T {{ loop {{}} }}\n{}", String::from_iter(functions))
}

struct Walk<'a> {
    index: &'a Value,
    statements: Vec<String>,
}

impl<'a> Walk<'a> {
    /// None for what is private, or another crate's.
    fn item(&self, id: &Value) -> Option<&'a Value> {
        self.index.get(id.to_string())
    }

    fn items(&self, ids: &Value) -> Vec<&'a Value> {
        ids.as_array().into_iter().flatten().filter_map(|id| self.item(id)).collect()
    }

    /// Visits what a module holds, or the variants of an enum.
    fn members(&mut self, parent: &Value, path: &str) {
        let inner = &parent["inner"];
        for item in [self.items(&inner["module"]["items"]), self.items(&inner["enum"]["variants"])].concat() {
            let import = &item["inner"]["use"];
            match (import["is_glob"].as_bool(), self.item(&import["id"])) {
                (None, _) => self.visit(item, &format!("{path}::{}", name(item))),
                (Some(true), target) => target.into_iter().for_each(|target| self.members(target, path)),
                (Some(false), target) => self.visit(target.unwrap_or(item), &format!("{path}::{}", name(import))),
            }
        }
    }

    fn visit(&mut self, item: &Value, path: &str) {
        let inner = &item["inner"];
        // A variant cannot be imported through an alias of its enum, which is as good as the enum to other code.
        if inner.get("variant").is_some() {
            let fields = self.items(&inner["variant"]["kind"]["struct"]["fields"]);
            let fields = String::from_iter(fields.into_iter().map(|field| format!("{}: _, ", name(field))));
            return self.statements.push(format!("let {path} {{ {fields}.. }} = any() else {{ return }};"));
        }
        self.statements.push(format!("use {path};"));
        self.members(item, path);

        let shape = &inner["struct"]["kind"];
        for field in [self.items(&shape["plain"]["fields"]), self.items(&shape["tuple"])].concat() {
            self.statements.push(format!("let it @ {path} {{ .. }} = any(); &it.{};", name(field)));
        }
        let blocks = [self.items(&inner["struct"]["impls"]), self.items(&inner["enum"]["impls"])].concat();
        let inherent = blocks.into_iter().map(|block| &block["inner"]["impl"]).filter(|block| block["trait"].is_null());
        for block in inherent.chain([&inner["trait"]]) {
            let values = self.items(&block["items"]).into_iter().filter(|it| it["inner"].get("assoc_type").is_none());
            self.statements.extend(values.map(|value| format!("{path}::{};", name(value))));
        }
    }
}

fn name(item: &Value) -> &str {
    item["name"].as_str().unwrap_or_default()
}
