//! The patterns of `--markers`.

use super::glob::Glob;
use super::match_flag::MatchFlag;
use crate::elf::Marker;
use crate::signature::{Capture, Scalar, Shape};
use serde::{Deserialize, Serialize};

/// A glob on `provider:name` or on the name alone, with optional formats for the arguments.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MarkerPattern {
    pub text: String,
    glob: Glob,
    formats: Vec<Format>,
    #[serde(skip)]
    match_flag: MatchFlag,
}

/// A marker's note specifies only the size and signedness of an argument.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Format {
    Number,
    Hex,
    String,
    /// The length of the preceding string argument, which then needs no NUL.
    Length,
}

impl MarkerPattern {
    pub fn parse(input: &str) -> Result<Self, String> {
        let input = input.trim();
        let (text, formats) = input.strip_suffix(')').and_then(|rest| rest.rsplit_once('(')).unwrap_or((input, ""));
        let format = |word: &str| match word.trim() {
            "" | "_" => Ok(Format::Number),
            "hex" => Ok(Format::Hex),
            "str" => Ok(Format::String),
            "len" => Ok(Format::Length),
            other => Err(format!("`{other}` is not a format; specify `str`, `len`, `hex` or `_` for each argument")),
        };
        let text = text.trim_end();
        if text.is_empty() {
            return Err("specify PROVIDER:NAME, or `*` for all markers".to_owned());
        }
        Ok(Self {
            text: text.to_owned(),
            glob: Glob::parse(text).map_err(|kind| format!("the pattern {kind}"))?,
            formats: formats.split(',').map(format).collect::<Result<_, _>>()?,
            match_flag: MatchFlag::default(),
        })
    }

    /// Also records a match, for [`Self::explain_if_unused`].
    pub fn matches(&self, marker: &Marker) -> bool {
        let is_match = self.matches_full_name(&marker.full_name());
        if is_match {
            self.match_flag.set();
        }
        is_match
    }

    /// `full_name` is `provider:name`. Tools and manuals write `gc-start` for the name `gc__start` in a note.
    pub fn matches_full_name(&self, full_name: &str) -> bool {
        let matches_any_form = |name: &str| self.glob.matches(name) || self.glob.matches(&name.replace("__", "-"));
        let short_name = full_name.split_once(':').map(|(_, name)| name).filter(|_| !self.text.contains(':'));
        matches_any_form(full_name) || short_name.is_some_and(matches_any_form)
    }

    /// For the end of a run: a message if the pattern has never matched.
    pub fn explain_if_unused(&self) -> Option<String> {
        (!self.match_flag.is_set()).then(|| {
            format!("no marker matched `{}` during the recording; `attach list --markers` shows a program's", self.text)
        })
    }

    pub fn apply_formats(&self, arguments: &mut [Capture]) {
        let index_of = |number: usize| arguments.iter().position(|it| it.name == format!("arg{number}"));
        let indices: Vec<_> = (1..=self.formats.len()).map(index_of).collect();
        for (at, format) in self.formats.iter().enumerate() {
            let length = match (self.formats.get(at + 1), indices.get(at + 1)) {
                (Some(Format::Length), Some(&Some(next))) => match &arguments[next].shape {
                    Shape::Scalar(source, Scalar::Signed(_) | Scalar::Unsigned(_)) => Some(source.clone()),
                    _ => None,
                },
                _ => None,
            };
            let Some(shape) = indices[at].map(|index| &mut arguments[index].shape) else { continue };
            let Shape::Scalar(source, Scalar::Signed(8) | Scalar::Unsigned(8)) = shape.clone() else { continue };
            match (format, length) {
                (Format::Number | Format::Length, _) => {}
                (Format::Hex, _) => *shape = Shape::Scalar(source, Scalar::Hex),
                (Format::String, None) => *shape = Shape::CString(source),
                (Format::String, Some(length)) => *shape = Shape::String { address: source, length },
            }
        }
    }

    /// The error message for a pattern that matches none of `markers`, which are all those of the process.
    pub fn explain_no_match(&self, markers: &[Marker]) -> String {
        const MAX_SUGGESTIONS: usize = 5;
        let mut names: Vec<String> = markers.iter().map(Marker::full_name).collect();
        let score_similarity = |name: &String| strsim::sorensen_dice(&self.text, name);
        names.sort_by(|a, b| score_similarity(b).total_cmp(&score_similarity(a)).then_with(|| a.cmp(b)));
        names.dedup();
        names.truncate(MAX_SUGGESTIONS);
        let hint = match names.is_empty() {
            true => "the process has no markers. If a library that is loaded later has them, add --pending".to_owned(),
            false => format!("the most similar are {}. `attach list --markers` shows all", names.join(", ")),
        };
        format!("no marker matches `{}`; {hint}", self.text)
    }
}
