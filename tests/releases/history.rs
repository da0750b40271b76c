//! Takes the files of the releases from git history.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use crate::programs::start;
use crate::support::skip;

pub const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// The output of a git command, if it succeeds.
pub fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).current_dir(CHECKOUT).output().ok()?;
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}

/// Whether git history has the commit. If not, it reports a skip.
pub fn is_in_history(commit: &str) -> bool {
    let found = git(&["cat-file", "-e", &format!("{commit}^{{commit}}")]).is_some();
    if !found {
        skip(&format!("checking release {commit} needs a git checkout that has that commit"));
    }
    found
}

/// The released commits, newest first, or none if history lacks one.
pub fn released_commits() -> Vec<&'static str> {
    let commits: Vec<_> = include_str!("commits.txt").lines().filter(|line| !line.starts_with('#')).rev().collect();
    assert!(!commits.is_empty(), "commits.txt lists no release");
    if commits.iter().all(|commit| is_in_history(commit)) { commits } else { Vec::new() }
}

/// Runs `test` on each release that has all of `paths`, unless a later release has the same contents in them.
pub fn each_release_with(paths: &[&str], test: impl Fn(&Release)) {
    let commits = released_commits();
    let mut tested = HashSet::new();
    for &commit in &commits {
        let object_ids: Option<Vec<_>> =
            paths.iter().map(|path| git(&["rev-parse", "--verify", &format!("{commit}:{path}")])).collect();
        if object_ids.is_some_and(|object_ids| tested.insert(object_ids)) {
            test(&Release::extract(commit, paths));
        }
    }
    assert!(commits.is_empty() || !tested.is_empty(), "no release has {paths:?}");
}

/// Some files of a release, in a scratch folder.
pub struct Release {
    pub commit: &'static str,
    pub folder: PathBuf,
}

impl Release {
    fn extract(commit: &'static str, paths: &[&str]) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("release-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&folder).unwrap();
        let archive = folder.join("files.tar");
        git(&[&["archive", "--output", archive.to_str().unwrap(), commit], paths].concat())
            .expect("git archive failed");
        start(Command::new("tar").arg("-xf").arg(archive).current_dir(&folder)).succeeds();
        Self { commit, folder }
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.folder.join(path)).unwrap()
    }

    /// The text of a file between the first `opening` and the next `closing`.
    pub fn excerpt(&self, path: &str, opening: &str, closing: &str) -> String {
        let text = self.read(path);
        let found = text.split_once(opening).and_then(|(_, rest)| rest.split_once(closing));
        found.unwrap_or_else(|| panic!("{path} has nothing between {opening:?} and {closing:?}")).0.into()
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.join(path);
        fs::write(&path, contents).unwrap();
        path
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("failed on release {}, whose files stay in {}", self.commit, self.folder.display());
        } else {
            fs::remove_dir_all(&self.folder).unwrap();
        }
    }
}
