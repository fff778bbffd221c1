//! The examples and docs stay valid, and imports run one way.

use std::fs;
use std::path::{Path, PathBuf};

use weirgate::config::{Config, Purpose, Settings, Sources, Watched, warnings};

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

#[test]
fn every_example_is_valid_and_earns_no_warning() {
    let examples: Vec<_> = files(&root().join("examples"), "toml")
        .into_iter()
        .filter(|file| !file.iter().any(|part| part == "traefik"))
        .collect();
    assert!(examples.len() >= 3);
    for file in examples {
        let sources = Sources { file: Some(file.clone()), ..Sources::default() };
        let config =
            Config::load(&sources, Purpose::Serve, &mut Watched::default()).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(warnings(&config), [""; 0], "{}", file.display());
    }
}

/// A block may be a fragment: it gets a policy, and an accounts file and secrets under the names that docs use.
#[test]
fn every_settings_block_in_the_docs_is_valid() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("keys.csv"), "key,account,plan\na,b,c\n").unwrap();
    let mut checked = 0;
    for page in [root().join("README.md")].into_iter().chain(files(&root().join("docs"), "md")) {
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
