//! Finding the name that a user probably meant.

/// Longer text is no misspelling of any name, and comparing it would take long.
const WORD_BYTES_MAX: usize = 128;

/// Such as `; did you mean "add"?`, or nothing if no name is close. Case, hyphens and underscores count for nothing. A
/// name that ends in the word is close too, as `REDUCTION_SUM` is to `sum`.
pub(crate) fn suggestion<S: AsRef<str>>(word: &str, names: impl IntoIterator<Item = S>) -> String {
    if word.is_empty() || word.len() > WORD_BYTES_MAX {
        return String::new();
    }
    let plain = |text: &str| text.to_lowercase().replace(['-', '_'], "");
    let wanted = plain(word);
    let distance = |name: &str| {
        let tails = name.match_indices('_').map(|(place, _)| (&name[place..], 1));
        let distances = tails
            .chain([(name, 0)])
            .map(|(part, skips)| (strsim::damerau_levenshtein(&wanted, &plain(part)), skips));
        distances.min().expect("the whole name is among them")
    };
    let others = names.into_iter().filter(|name| name.as_ref() != word);
    match others.map(|name| (distance(name.as_ref()), name)).min_by_key(|(distance, _)| *distance) {
        Some(((edits, _), name)) if edits <= wanted.len().div_ceil(4) => {
            format!("; did you mean \"{}\"?", name.as_ref())
        }
        _ => String::new(),
    }
}

/// Such as `; “ is U+201C, which is not ASCII`, if the text has such a character. Word processors and web pages bring
/// them in, and many look like the right one or like nothing at all.
pub(crate) fn stray_character(text: &str) -> String {
    let Some(stray) = text.chars().find(|character| !character.is_ascii()) else { return String::new() };
    let advice = match stray {
        '‘' | '’' | '“' | '”' | '„' | '«' | '»' => "; use a straight quote",
        '‐' | '‑' | '–' | '—' | '−' => "; use a hyphen",
        _ if stray.is_whitespace() => "; use a plain space",
        _ => "",
    };
    format!("; the character {} (U+{:04X}) is not ASCII{advice}", stray.escape_debug(), u32::from(stray))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_name_is_suggested() {
        let names = ["all_reduce", "reduce", "add", "REDUCTION_SUM", "REDUCTION_MIN"];
        for (word, meant) in
            [("allreduce", "all_reduce"), ("redcue", "reduce"), ("ad", "add"), ("sum", "REDUCTION_SUM")]
        {
            assert_eq!(suggestion(word, names), format!("; did you mean \"{meant}\"?"));
        }
        assert_eq!(suggestion("infeed", names), "");
    }
}
