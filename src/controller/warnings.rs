//! The warnings of a session, of which only the first few are shown.

use super::lock;
use indexmap::IndexSet;
use std::sync::Mutex;

const MAX_SHOWN_WARNINGS: usize = 10;

#[derive(Default)]
pub struct Warnings(Mutex<WarningList>);

#[derive(Default)]
struct WarningList {
    shown: IndexSet<String>,
    omitted_count: usize,
}

impl Warnings {
    pub fn insert(&self, warning: String) {
        let mut list = lock(&self.0);
        if list.shown.len() < MAX_SHOWN_WARNINGS {
            list.shown.insert(warning);
        } else if !list.shown.contains(&warning) {
            list.omitted_count += 1;
        }
    }

    /// For warnings that are shown however many others there are.
    pub fn insert_unlimited(&self, warnings: Vec<String>) {
        lock(&self.0).shown.extend(warnings);
    }

    pub fn take_lines(&self) -> Vec<String> {
        let WarningList { shown, omitted_count } = std::mem::take(&mut *lock(&self.0));
        let omitted = (omitted_count > 0).then(|| format!("{omitted_count} more warnings are not shown"));
        shown.into_iter().chain(omitted).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_past_the_limit_are_counted() {
        let warnings = Warnings::default();
        (0..13).chain(0..2).for_each(|index| warnings.insert(index.to_string()));
        assert_eq!(warnings.take_lines()[9..], ["9", "3 more warnings are not shown"]);
    }
}
