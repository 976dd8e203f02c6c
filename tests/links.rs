//! The links in the README and the manual lead somewhere, on a git host and on docs.rs.
//!
//! A link from a page of the manual to another file is a reference whose label is its path, as in
//! `[the cap][keyed.md#at-the-cap]`. The page defines the label for a git host, and
//! `src/manual/links.md` defines it for rustdoc. Write ordinary links, and let this command turn them
//! into references and write both definitions:
//!
//! `MEND_LINKS=1 cargo test --test links`

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use pulldown_cmark::{BrokenLink, CowStr, Event, LinkType, Options, Parser, Tag, TagEnd};

/// rustdoc's own pages use these ids, so it gives another to a heading that would have one of them.
const RUSTDOC_IDS: [&str; 8] = [
    "fields",
    "help",
    "implementations",
    "implementors",
    "layout",
    "search",
    "settings",
    "variants",
];

struct Link {
    target: String,
    /// The byte after the link, if the link is written as `[text](target)`.
    inline_end: Option<usize>,
    /// The label, if the link is a reference.
    label: String,
}

impl Link {
    fn is_external(&self) -> bool {
        self.target.starts_with("https://")
    }

    fn is_to_another_file(&self) -> bool {
        !self.is_external() && !self.target.starts_with('#')
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap().replace("\r\n", "\n")
}

fn pages() -> BTreeSet<PathBuf> {
    let files = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// Links and images. A reference that has no definition yet leads to its label.
fn links(text: &str) -> Vec<Link> {
    let to_label = |link: BrokenLink<'_>| {
        let label = CowStr::from(link.reference.to_string());
        (link.link_type == LinkType::Reference).then(|| (label, "".into()))
    };
    let parser =
        Parser::new_with_broken_link_callback(text, Options::ENABLE_TABLES, Some(to_label));
    let link = |(event, range): (Event<'_>, std::ops::Range<usize>)| match event {
        Event::Start(
            Tag::Link { link_type, dest_url, id, .. } | Tag::Image { link_type, dest_url, id, .. },
        ) => Some(Link {
            target: dest_url.to_string(),
            inline_end: (link_type == LinkType::Inline).then_some(range.end),
            label: id.to_string(),
        }),
        _ => None,
    };
    parser.into_offset_iter().filter_map(link).collect()
}

/// The id of each heading, by the rule that GitHub and rustdoc share.
fn anchors(text: &str) -> Vec<String> {
    let (mut anchors, mut heading) = (Vec::new(), None::<String>);
    for event in Parser::new_ext(text, Options::ENABLE_TABLES) {
        match (event, &mut heading) {
            (Event::Start(Tag::Heading { .. }), _) => heading = Some(String::new()),
            (Event::Text(words) | Event::Code(words), Some(heading)) => {
                let kept = words.chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
                heading.extend(kept.map(|c| if c == ' ' { '-' } else { c.to_ascii_lowercase() }));
            }
            (Event::End(TagEnd::Heading(_)), _) => anchors.extend(heading.take()),
            _ => {}
        }
    }
    anchors
}

/// Why the link from the file `from` is dead, if it is.
fn fault(from: &Path, target: &str) -> Option<&'static str> {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let path = if file.is_empty() { from.to_owned() } else { from.with_file_name(file) };
    if !path.exists() {
        Some("there is no such file")
    } else if anchor.is_empty() {
        None
    } else if !anchors(&read(&path)).iter().any(|found| found == anchor) {
        Some("there is no such heading")
    } else {
        RUSTDOC_IDS.contains(&anchor).then_some("rustdoc keeps that id, so rename the heading")
    }
}

/// The page with a reference for each link to another file, and their definitions at its end.
fn with_references(page: &str) -> String {
    let is_definition = |line: &&str| {
        let parts = line.strip_prefix('[').and_then(|line| line.split_once("]: "));
        parts.is_some_and(|(label, path)| label == path)
    };
    let mut text = page.lines().filter(|line| !is_definition(line)).collect::<Vec<_>>().join("\n");
    let mut definitions = BTreeSet::new();
    for link in links(&text).iter().rev().filter(|link| link.is_to_another_file()) {
        let Link { target, inline_end, label } = link;
        if let Some(end) = *inline_end {
            let inline = format!("({target})");
            assert!(text[..end].ends_with(&inline), "the link to {target} has more than a path");
            text.replace_range(end - inline.len()..end, &format!("[{target}]"));
        } else {
            assert_eq!(label, target, "a label must be its path, or rustdoc will not know it");
        }
        definitions.insert(format!("[{target}]: {target}\n"));
    }
    let gap = if definitions.is_empty() { "" } else { "\n" };
    format!("{}\n{gap}{}", text.trim_end(), String::from_iter(definitions))
}

/// Where a link from a page leads in rustdoc's output, which has none of the repository's files.
fn rustdoc_target(target: &str) -> String {
    match target.split_once(".md") {
        Some((page, anchor)) if !page.contains('/') => {
            format!("crate::manual::{}{anchor}", page.replace('-', "_"))
        }
        _ if target.ends_with(".svg") => {
            let escaped = |byte: u8| match byte.is_ascii_alphanumeric() || b"-./:=".contains(&byte)
            {
                true => char::from(byte).to_string(),
                false => format!("%{byte:02X}"),
            };
            let picture = read(&root().join("docs").join(target));
            format!("data:image/svg+xml,{}", String::from_iter(picture.bytes().map(escaped)))
        }
        _ => "crate::manual#files-in-the-repository".into(),
    }
}

fn check_or_mend(path: &Path, expected: &str) {
    if read(path) != expected {
        let remedy = "run `MEND_LINKS=1 cargo test --test links`";
        assert!(env::var_os("MEND_LINKS").is_some(), "{} is out of step: {remedy}", path.display());
        fs::write(path, expected).unwrap();
    }
}

/// One test, so that no page is read while it is being mended.
#[test]
fn every_link_works_on_a_git_host_and_on_docs_rs() {
    let mut dead = Vec::new();
    for path in pages().into_iter().chain(["README.md", "CONTRIBUTING.md"].map(|f| root().join(f)))
    {
        for Link { target, .. } in links(&read(&path)).iter().filter(|link| !link.is_external()) {
            dead.extend(fault(&path, target).map(|why| format!("{path:?} to {target}: {why}")));
        }
    }
    assert!(dead.is_empty(), "dead links:\n{}", dead.join("\n"));

    let mut definitions = BTreeSet::new();
    for path in pages() {
        let page = with_references(&read(&path));
        check_or_mend(&path, &page);
        for Link { target, .. } in links(&page).iter().filter(|link| link.is_to_another_file()) {
            definitions.insert(format!("[{target}]: {}\n", rustdoc_target(target)));
        }
    }
    let note = "[//]: # (Written by tests/links.rs. Do not edit.)";
    let file = format!("{note}\n{}\n", String::from_iter(definitions));
    check_or_mend(&root().join("src/manual/links.md"), &file);
}

/// rustdoc checks the module in such a link, but not the heading.
#[test]
fn the_crates_front_page_links_to_headings_that_exist() {
    let front_page = root().join("src/lib.rs");
    for rest in read(&front_page).split("](manual::").skip(1) {
        let (target, _) = rest.split_once(')').unwrap();
        let (module, anchor) = target.split_once('#').unwrap_or((target, ""));
        let target = format!("../docs/{}.md#{anchor}", module.replace('_', "-"));
        assert_eq!(fault(&front_page, &target), None, "{target}");
    }
}

#[test]
fn every_page_is_on_docs_rs_and_has_its_code_tested() {
    let [manual, doctests] =
        ["src/manual/mod.rs", "tests/manual.rs"].map(|f| read(&root().join(f)));
    for path in pages() {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let (module, file) = (name.replace('-', "_"), format!("../docs/{name}.md"));
        assert!(manual.contains(&format!("{module}: \"../{file}\"")), "{name} has no module");
        assert!(manual.contains(&format!("]({module})")), "{name} is not in the list of pages");
        assert!(doctests.contains(&file), "{name} is not in tests/manual.rs");
    }
}

#[test]
fn code_that_the_doctests_skip_is_compiled_in_a_crate_of_its_own() {
    let compiled = read(&root().join("tests/actix/main.rs"));
    for path in pages() {
        for rest in read(&path).split("```rust,ignore\n").skip(1) {
            let (code, _) = rest.split_once("```").unwrap();
            assert!(compiled.contains(code), "tests/actix/main.rs lacks this code:\n{code}");
        }
    }
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let page = root().join("README.md");
    for dead in ["nowhere.md", "CONTRIBUTING.md#nowhere", "#nowhere", "plans.md"] {
        assert!(fault(&page, dead).is_some(), "{dead}");
    }
}

#[test]
fn links_to_other_files_become_references_and_code_stays() {
    let mended = "[a][x.md#y] [b](#z) `[c](x.md)`\n\n[x.md#y]: x.md#y\n";
    assert_eq!(with_references("[a](x.md#y) [b](#z) `[c](x.md)`\n\n[old.md]: old.md\n"), mended);
    assert_eq!(with_references(mended), mended);
}
