//! `cargo generate`, with each option, and a generated project's later life.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::workshop::*;

const LINT: &str = "cargo fmt --all --check; cargo clippy -q --locked --all-targets -- -D warnings";

/// Fails on anything that gives the template away, or that generation has damaged.
fn assert_reads_as_its_own(project: &Path, name: &str, example: bool) -> Result<()> {
    let mut traces = vec!["order-service", "order_service", "{%", "#~", "//~", "<!---->"];
    traces.extend([
        "baseline.rs",
        "xtask bench",
        "xtask soak",
        "interop",
        "performance.md",
        "adopting.md",
    ]);
    if !example {
        traces.extend(["orders", "Order", "order.placed", "payment"]);
    }
    let files = shell(project, "git ls-files --others --exclude-standard")?;
    for file in files.lines() {
        let text = fs::read_to_string(project.join(file))?.replace("Ordering", "");
        let text = text.replace("OrderedConfig", "");
        let trace = traces.iter().find(|trace| text.contains(**trace) || file.contains(**trace));
        assert!(trace.is_none(), "{file} has {trace:?}");
        assert!(!file.contains("template/") && !file.ends_with(".rhai"), "{file} is left");
    }
    for intact in [".github/workflows/ci.yaml", "k8s/components/monitoring/dashboard.json"] {
        assert_eq!(fs::read(project.join(intact))?, fs::read(intact)?);
    }
    assert!(fs::read_to_string(project.join("README.md"))?.starts_with(&format!("# {name}\n")));
    // Cargo would move a renamed entry that is out of order, and so dirty the first commit.
    let lock_file = fs::read(project.join("Cargo.lock"))?;
    shell(project, "cargo tree --depth 0")?;
    assert!(lock_file == fs::read(project.join("Cargo.lock"))?, "Cargo rewrote Cargo.lock");
    let kubectl = xtask::programs::KUBECTL.path()?;
    let rendered = shell(project, &format!("'{}' kustomize k8s/overlays/mesh", kubectl.display()))?;
    assert!(rendered.contains(&format!("  name: {name}\n")));
    shell(project, "test -x k8s/overlays/demo/up.sh").map(drop)
}

#[tokio::test]
async fn the_default_project_passes_its_own_tests() -> Result<()> {
    let workshop = Workshop::new().await?;
    let readme = fs::read_to_string("README.md")?;
    let generate = readme.lines().find(|line| line.starts_with("cargo generate")).unwrap();
    let script = format!("{}; {generate} --silent", use_cargo_generate(OLDEST)?);
    shell(&workshop.path("template"), &script)?;
    assert_reads_as_its_own(&workshop.path("parcel-desk"), "parcel-desk", true)?;
    shell(&workshop.path("parcel-desk"), "cargo xtask test").map(drop)
}

#[tokio::test]
async fn the_barest_project_passes_its_own_tests_and_grows_as_its_docs_say() -> Result<()> {
    let workshop = Workshop::new().await?;
    workshop.generate(NEWEST, "--name Notify -d broker=webhook -d example=false")?;
    let project = &workshop.path("notify");
    assert_reads_as_its_own(project, "notify", false)?;
    shell(project, "cargo xtask test")?;

    let part = |heading| blocks(&project.join("docs/extending.md"), heading);
    let (resource, consumer) = (part("A resource")?, part("A consumer")?);
    write(&project.join("migrations/20270105_parcels.sql"), &resource[0])?;
    write(&project.join("src/parcels.rs"), &format!("{}\n{}", resource[1], consumer[0]))?;
    write(&project.join("xtask/src/sample.rs"), &resource[3])?;
    edit(&project.join("src/lib.rs"), "pub mod secret;", "mod parcels;\npub mod secret;")?;
    for (place, code) in [
        ("authenticated: OpenApiRouter::new()", &resource[2]),
        ("Inbox::new(pool.clone())", &consumer[1]),
        ("Inbox::new(pool.clone())", &part("Other topics")?[0]),
        ("start_housekeeping(&pool, &shutdown);", &part("A periodic job")?[0]),
        ("start_housekeeping(&pool, &shutdown);", &part("A dependency")?[0]),
    ] {
        edit(&project.join("src/app.rs"), place, &format!("{place}{code}"))?;
    }
    fs::remove_file(project.join("src/notes.rs"))?;
    fs::remove_file(project.join("migrations/0004_notes.sql"))?;
    edit(&project.join("src/lib.rs"), "mod notes;\n", "")?;
    edit(
        &project.join("src/app.rs"),
        ".merge(crate::notes::routes(pool, &streams, shutdown))",
        "",
    )?;
    assert!(shell(project, &resource[4])?.contains("Nothing was lost."));
    // The first run rewrites the snapshot. The shared tests must bear the user's job and routes.
    shell(project, "cargo test --test service openapi || true; cargo xtask test").map(drop)
}

#[tokio::test]
async fn every_other_combination_is_clean() -> Result<()> {
    let workshop = Workshop::new().await?;
    for (version, given, broker, example) in [
        (NEWEST, "stock_ledger2", "nats", false),
        (OLDEST, "kafka_orders", "kafka", true),
        (OLDEST, "a", "kafka", false),
        (NEWEST, "a-name-that-is-just-as-long-as-is-let-be", "webhook", true),
    ] {
        workshop.generate(
            version,
            &format!("--name {given} -d broker={broker} -d example={example}"),
        )?;
        let project = &workshop.path(given);
        assert_reads_as_its_own(project, &given.replace('_', "-"), example)?;
        let features = if broker == "webhook" { "[]".into() } else { format!("[{broker:?}]") };
        assert!(
            fs::read_to_string(project.join("Cargo.toml"))?
                .contains(&format!("default = {features}"))
        );
        shell(project, LINT)?;
    }
    Ok(())
}

#[tokio::test]
async fn an_impossible_name_is_refused_with_the_reason() -> Result<()> {
    let workshop = Workshop::new().await?;
    for version in [OLDEST, NEWEST] {
        for (name, reason) in [
            ("2fast", "start with a letter"),
            ("café", "only ASCII"),
            (&"a".repeat(41), "40 characters"),
            ("xtask", "uses that name"),
            ("config", "a dependency has it"),
        ] {
            let error = workshop.generate(version, &format!("--name {name}")).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
            _ = fs::remove_dir(workshop.path(name));
            assert!(!workshop.path(name).exists());
        }
    }
    Ok(())
}

#[tokio::test]
async fn inside_a_workspace_it_stands_alone_and_leaves_the_parent_as_it_was() -> Result<()> {
    let workshop = Workshop::new().await?;
    let manifest = "# Mine.\n[workspace]\nmembers = []\n";
    write(&workshop.path("Cargo.toml"), manifest)?;
    for (version, name, option) in [(OLDEST, "first", "--no-workspace"), (NEWEST, "second", "")] {
        workshop.generate(version, &format!("--name {name} {option}"))?;
        assert_eq!(fs::read_to_string(workshop.path("Cargo.toml"))?, manifest);
        shell(&workshop.path(name), "cargo tree --locked --depth 0")?;
    }
    Ok(())
}

#[tokio::test]
async fn a_later_version_merges_with_the_projects_own_changes() -> Result<()> {
    let workshop = Workshop::new().await?;
    workshop.generate(NEWEST, "--name parcel-desk -d broker=kafka -d example=false")?;
    let (project, template) = (&workshop.path("parcel-desk"), &workshop.path("template"));
    let version = format!("\"{}\"", env!("CARGO_PKG_VERSION"));
    shell(project, "git add -A; git commit -qm generated")?;
    edit(&project.join("src/app.rs"), "/// The HTTP API.", "/// Our own change.")?;
    shell(project, "git commit -qam ours")?;
    edit(&template.join("src/app.rs"), "Starts each part", "Their change")?;
    edit(&template.join("template/prepare.rhai"), &version, "\"9.9.9\"")?;
    shell(template, "git commit -qam theirs")?;

    let steps = blocks(&project.join("docs/extending.md"), "Taking a later version")?.concat();
    shell(
        project,
        &format!("{}; TEMPLATE={}\n{steps}", use_cargo_generate(NEWEST)?, workshop.url()),
    )?;
    let app = fs::read_to_string(project.join("src/app.rs"))?;
    assert!(app.contains("Our own change") && app.contains("Their change"));
    assert!(fs::read_to_string(project.join(".template.toml"))?.contains("9.9.9"));
    let changed = shell(project, "git diff --name-only HEAD^ HEAD")?;
    assert_eq!(changed, ".template.toml\nsrc/app.rs\n");
    Ok(())
}
