//! No files of `src/` import one another in a circle, but for the few that are named here.
//!
//! A path leads to the file that defines its item, through `crate::`, `super::` and any re-exports. A re-export alone
//! is no import, and unit tests are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The modules of each circle that cannot be untied, and why.
const INHERENT: &[(&[&str], &str)] = &[
    (&["zset", "zset::builder"], "a builder makes a set, and a log becomes a general set through a builder"),
    (&["keyspace", "keyspace::locked"], "a keyspace and the guard that borrows it"),
    (&["policy::method", "policy::request"], "a request caches its method overrides, which are read from the request"),
    (&["limiter", "limiter::reservations", "limiter::ticket"], "the limiter keeps tickets, which settle with it"),
    (&["limiter::local", "limiter::local::pressure"], "methods of `Local`, beside the field that only they use"),
    (
        &[
            "limiter::shared",
            "limiter::shared::batcher",
            "limiter::shared::clock",
            "limiter::shared::decide",
            "limiter::shared::long_logs",
            "limiter::shared::monitor",
            "limiter::shared::operate",
            "limiter::shared::resync",
        ],
        "methods of `Shared`, beside the fields that only they use, and the tasks that it starts and that call it",
    ),
    (
        &[
            "config::accounts",
            "config::files",
            "config::identity",
            "config::layers",
            "config::settings",
            "config::store",
            "config::validate",
        ],
        "a section is declared beside the code that loads its files, whose paths depend on the layer that set them",
    ),
];

/// Such as `["zset", "log", "ring"]`.
type ItemPath = Vec<String>;

#[derive(Default)]
struct Module {
    /// What each name in a `use` stands for.
    bindings: BTreeMap<String, ItemPath>,
    /// Every path in the code, and those of private `use`s.
    paths: Vec<ItemPath>,
}

fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first.is_alphanumeric() || first == '_')
}

/// Names, `::` and single marks, without comments.
fn tokens(source: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    for line in source.lines() {
        let mut rest = line.split("//").next().unwrap().trim();
        while let Some(first) = rest.chars().next() {
            let length = match rest.find(|mark: char| !mark.is_alphanumeric() && mark != '_') {
                Some(0) if rest.starts_with("::") => 2,
                Some(0) => first.len_utf8(),
                end => end.unwrap_or(rest.len()),
            };
            tokens.push(rest[..length].to_owned());
            rest = rest[length..].trim_start();
        }
    }
    tokens
}

/// The names that a `use` binds, given its tokens from after `use` up to and including the `;`.
fn bindings(tree: &[String]) -> Vec<(String, ItemPath)> {
    let mut found = Vec::new();
    let mut path = ItemPath::new();
    let mut group_starts = vec![0];
    for (at, token) in tree.iter().enumerate() {
        let previous = tree[at.saturating_sub(1)].as_str();
        match token.as_str() {
            "{" => group_starts.push(path.len()),
            "," | "}" | ";" => {
                if is_name(previous) {
                    let name = if previous == "self" { path.last().unwrap() } else { previous };
                    found.push((name.to_owned(), path.clone()));
                }
                path.truncate(*group_starts.last().unwrap());
                group_starts.pop_if(|_| token == "}");
            }
            "::" | "as" | "self" => {}
            _ if previous == "as" => {}
            _ => path.push(token.clone()),
        }
    }
    found
}

impl Module {
    fn parse(source: &str) -> Self {
        let tokens = tokens(source.split("#[cfg(test)]\nmod tests {").next().unwrap());
        let mut module = Self::default();
        let mut at = 0;
        while at < tokens.len() {
            let previous = if at == 0 { "" } else { &tokens[at - 1] };
            if tokens[at] == "use" && ["", ";", "{", "}", "]", ")", "pub"].contains(&previous) {
                let end = at + tokens[at..].iter().position(|token| token == ";").unwrap();
                let bound = bindings(&tokens[at + 1..=end]);
                if !["pub", ")"].contains(&previous) {
                    module.paths.extend(bound.iter().map(|(_, path)| path.clone()));
                }
                module.bindings.extend(bound);
                at = end;
            } else if is_name(&tokens[at]) && previous == "::" {
                module.paths.last_mut().unwrap().push(tokens[at].clone());
            } else if is_name(&tokens[at]) && !["mod", "."].contains(&previous) {
                module.paths.push(vec![tokens[at].clone()]);
            }
            at += 1;
        }
        module
    }
}

#[derive(Default)]
struct Crate(BTreeMap<ItemPath, Module>);

impl Crate {
    fn read(&mut self, folder: &Path, parent: &[String]) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let name = if ["mod", "lib"].contains(&stem) { parent.to_vec() } else { [parent, &[stem.into()]].concat() };
            if path.is_dir() {
                self.read(&path, &name);
            } else if path.extension().is_some_and(|extension| extension == "rs") && stem != "tests" {
                self.0.insert(name, Module::parse(&fs::read_to_string(&path).unwrap()));
            }
        }
    }

    /// The module that defines what `path` names, as seen from `module`. `None` if the path names a module.
    fn resolve(&self, module: &[String], path: &[String]) -> Option<ItemPath> {
        let (first, rest) = path.split_first()?;
        let child = [module, std::slice::from_ref(first)].concat();
        match (first.as_str(), self.0[module].bindings.get(first)) {
            ("crate", _) => self.resolve(&[], rest),
            ("super", _) => self.resolve(module.split_last()?.1, rest),
            _ if self.0.contains_key(&child) && !rest.is_empty() => self.resolve(&child, rest),
            (_, Some(target)) if target[0] != *first || self.0.contains_key(&child) => {
                self.resolve(module, &[target, rest].concat())
            }
            _ => (!self.0.contains_key(&child)).then(|| module.to_vec()),
        }
    }

    /// Each largest group of modules that all reach one another.
    fn circles(&self) -> BTreeSet<Vec<String>> {
        let imports_of = |name: &ItemPath| -> BTreeSet<ItemPath> {
            self.0[name].paths.iter().filter_map(|path| self.resolve(name, path)).collect()
        };
        let imports: BTreeMap<_, _> = self.0.keys().map(|name| (name, imports_of(name))).collect();
        let reached_from = |start: &ItemPath| {
            let mut reached = BTreeSet::new();
            let mut pending = Vec::from_iter(&imports[start]);
            while let Some(next) = pending.pop() {
                if reached.insert(next) {
                    pending.extend(&imports[next]);
                }
            }
            reached
        };
        let reach: BTreeMap<_, _> = self.0.keys().map(|name| (name, reached_from(name))).collect();
        let circle_of = |name: &ItemPath| -> Vec<String> {
            reach[name].iter().filter(|other| reach[**other].contains(name)).map(|other| other.join("::")).collect()
        };
        self.0.keys().map(circle_of).filter(|circle| circle.len() > 1).collect()
    }
}

#[test]
fn no_files_import_one_another_in_a_circle() {
    let mut source = Crate::default();
    source.read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
    let mut circles = source.circles();
    circles.retain(|circle| !INHERENT.iter().any(|(modules, _)| circle.iter().all(|it| modules.contains(&&**it))));
    assert!(circles.is_empty(), "move what these modules share into a file of its own: {circles:#?}");
}

#[test]
fn a_circle_is_found_through_re_exports_and_a_re_export_alone_is_none() {
    let circles_with = |second: &str| {
        let sources = [
            ("", "mod a; mod b;"),
            ("a", "mod inner; pub use inner::{First as Renamed}; pub struct Shared;"),
            ("a inner", "use super::Shared; use crate::b::{self}; pub struct First(Shared, b::Second);"),
            ("b", second),
        ];
        let parse =
            |(name, source): (&str, _)| (name.split_whitespace().map(Into::into).collect(), Module::parse(source));
        Vec::from_iter(Crate(sources.map(parse).into()).circles())
    };
    assert!(circles_with("pub struct Second(crate::a::Shared); // crate::a::Renamed").is_empty());
    assert_eq!(circles_with("pub struct Second(Box<super::a::Renamed>);"), [["a::inner", "b"]]);
}
