//! The examples and docs stay valid, and imports run one way.

use std::fs;
use std::path::{Path, PathBuf};

use weirgate::config::{Config, Purpose, Settings, Sources, Watched, warnings};

/// The first release's example of the library still compiles.
#[allow(dead_code)]
#[path = "../fixtures/examples-0.1.0/service.rs"]
mod first_service;

/// From the bottom up. A folder may import only from earlier rows.
const LAYERS: [&[&str]; 12] = [
    &["zset", "text_file", "usage", "address"],
    &["keyspace"],
    &["policy"],
    &["limiter"],
    &["net"],
    &["identity"],
    &["config"],
    &["http", "telemetry"],
    &["engine"],
    &["proxy", "admin", "replay", "library"],
    &["upgrade"],
    &["cli", "top"],
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

#[test]
fn imports_run_one_way() {
    let row = |module: &str| {
        LAYERS.iter().position(|row| row.contains(&module)).unwrap_or_else(|| panic!("no row for {module:?}"))
    };
    for file in files(&root().join("src"), "rs") {
        let top = file.strip_prefix(root().join("src")).unwrap().iter().next().unwrap();
        let own = top.to_str().unwrap().trim_end_matches(".rs");
        for import in
            fs::read_to_string(&file).unwrap().split("crate::").skip(1).filter(|_| !["lib", "main"].contains(&own))
        {
            let other = import.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            assert!(
                other == own || row(other) < row(own) || (own, other) == ("cli", "top"),
                "{} imports {other}",
                file.display()
            );
        }
    }
}

fn pages() -> impl Iterator<Item = PathBuf> {
    ["README.md", "CHANGELOG.md"].map(|name| root().join(name)).into_iter().chain(files(&root().join("docs"), "md"))
}

fn examples_in(folder: &str) -> Vec<(PathBuf, Config)> {
    let load = |file: PathBuf| {
        let sources = Sources { file: Some(file.clone()), ..Sources::default() };
        let config = Config::load(&sources, Purpose::Serve, &mut Watched::default());
        (file, config.unwrap_or_else(|error| panic!("{error}")))
    };
    files(&root().join(folder), "toml").into_iter().map(load).collect()
}

#[test]
fn every_example_is_valid_and_earns_no_warning() {
    let examples = examples_in("examples");
    assert!(examples.len() >= 9);
    for (file, config) in examples {
        assert_eq!(warnings(&config), [""; 0], "{}", file.display());
    }
}

#[test]
fn every_example_of_the_first_release_still_loads() {
    assert_eq!(examples_in("tests/fixtures/examples-0.1.0").len(), 9);
}

#[test]
fn every_guide_opens_with_the_whole_example_that_it_names() {
    let guides = files(&root().join("docs/guides"), "md");
    assert!(guides.len() >= 9);
    for guide in guides {
        let text = fs::read_to_string(&guide).unwrap();
        let block = text.split("```").nth(1).unwrap().split_once('\n').unwrap().1;
        let named = text.split_once("examples/").unwrap().1.split([']', ')', '`']).next().unwrap();
        let example = fs::read_to_string(root().join("examples").join(named)).unwrap();
        assert_eq!(block, example, "{} and examples/{named}", guide.display());
    }
}

/// The anchors that GitHub makes of a page's headings, and those that are written out.
fn anchors(page: &str) -> Vec<String> {
    let prose = page.split("```").step_by(2).flat_map(str::lines);
    let slug = |heading: &str| {
        let kept = heading.trim_start_matches('#').trim().chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let written = page.split("<a id=\"").skip(1).map(|rest| rest.split('"').next().unwrap().into());
    prose.filter(|line| line.starts_with('#')).map(slug).chain(written).collect()
}

#[test]
fn every_link_in_the_docs_leads_somewhere() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            let has_anchor = || anchors(&fs::read_to_string(&target).unwrap()).contains(&anchor.into());
            if !target.exists() || !(anchor.is_empty() || has_anchor()) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

/// A block may be a fragment: it gets a policy, and an accounts file and secrets under the names that docs use.
#[test]
fn every_settings_block_in_the_docs_is_valid() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("keys.csv"), "key,account,plan\na,b,c\n").unwrap();
    let mut checked = 0;
    for page in pages() {
        for block in fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
            let file = folder.path().join("block.toml");
            // Loading fetches a JWKS, and a test must stay on this machine.
            let block = block.split("```").next().unwrap().replace("https://id.example.com/.", "http://127.0.0.1:1/.");
            fs::write(&file, block).unwrap();
            let sources = Sources {
                file: Some(file),
                flags: vec![("policy.added.limit".into(), "1/s".into())],
                ..Sources::default()
            };
            if let Err(error) = Config::load(&sources, Purpose::Inspect, &mut Watched::default()) {
                panic!("{}: {error}", page.display());
            }
            checked += 1;
        }
    }
    assert!(checked > 5);
}

#[test]
fn the_committed_schema_is_current_and_the_docs_name_every_setting() {
    let schema = Settings::schema();
    let committed: serde_json::Value =
        serde_json::from_slice(&fs::read(root().join("docs/schema.json")).unwrap()).unwrap();
    assert!(committed == schema, "run: cargo run -- schema > docs/schema.json");
    let docs: String = files(&root().join("docs"), "md").iter().map(|page| fs::read_to_string(page).unwrap()).collect();
    for table in schema["$defs"].as_object().unwrap().values().chain([&schema]) {
        for name in table["properties"]
            .as_object()
            .into_iter()
            .flat_map(|settings| settings.keys())
            .filter(|name| *name != "$schema")
        {
            assert!(
                [
                    format!("`{name}`"),
                    format!(".{name}`"),
                    format!("[{name}"),
                    format!("`{name}."),
                    format!("\n{name} = ")
                ]
                .iter()
                .any(|form| docs.contains(form)),
                "{name}"
            );
        }
    }
}
