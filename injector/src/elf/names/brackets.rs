//! Takes demangled C++ and Rust names apart at their brackets.

/// The symbols of operators that contain a bracket, the longer before its prefixes.
const OPERATOR_SYMBOLS: [&str; 13] = ["<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "->", "()", "[]", "<", ">"];

/// Splits `name` into its outermost bracketed groups, the names of operators, and single other characters.
pub fn split_groups(mut name: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let mut closers = Vec::new();
        let mut length = 0;
        loop {
            let token = get_token(&name[length..]);
            length += token.len();
            // Between other brackets, `<` and `>` may be comparisons.
            let counts_angles = closers.last().is_none_or(|&closer| closer == ">");
            match token {
                "(" => closers.push(")"),
                "[" => closers.push("]"),
                "{" => closers.push("}"),
                "<" if counts_angles && !name[..length - 1].ends_with(')') => closers.push(">"),
                _ if closers.last() == Some(&token) => _ = closers.pop(),
                _ => {}
            }
            if closers.is_empty() || token.is_empty() {
                let group;
                (group, name) = name.split_at(length);
                return (!group.is_empty()).then_some(group);
            }
        }
    })
}

/// The word, operator name, arrow or single character that `rest` starts with.
fn get_token(rest: &str) -> &str {
    let word_length =
        rest.find(|character: char| !character.is_alphanumeric() && character != '_').unwrap_or(rest.len());
    let (word, after) = rest.split_at(word_length);
    let length = match word {
        "operator" if let Some(symbol) = OPERATOR_SYMBOLS.iter().find(|symbol| after.starts_with(**symbol)) => {
            word_length + symbol.len()
        }
        "" if rest.starts_with("->") => 2,
        "" => rest.chars().next().map_or(0, char::len_utf8),
        _ => word_length,
    };
    &rest[..length]
}

/// `ns::Table::get` for `ns::Table<int>::get[abi:cxx11]<char>` or `ns::Table<T>::get::<u8>`. A leading group stays.
pub fn strip_generics(name: &str) -> String {
    let mut stripped = String::with_capacity(name.len());
    for group in split_groups(name) {
        if group.starts_with('<') && !stripped.is_empty() {
            stripped.truncate(stripped.trim_end_matches([':', ' ']).len());
        } else if !group.starts_with("[abi:") {
            stripped.push_str(group);
        }
    }
    stripped
}

/// The name without its result type and parameters, for when the mangled name is not at hand.
pub fn strip_signature(name: &str) -> Option<String> {
    let groups: Vec<&str> = split_groups(name).collect();
    let end = groups.iter().rposition(|group| group.starts_with('('))?;
    let operator_index = groups[..end].iter().position(|group| group.starts_with("operator")).unwrap_or(end);
    // The enclosing function of a local name may have a qualifier, as in `f() const::{lambda()#1}`.
    let ends_result = |&index: &usize| groups[index] == " " && groups[index + 1] != "const";
    let start = (0..operator_index).rfind(ends_result).map_or(0, |space| space + 1);
    (start < end && !groups[end..].contains(&":")).then(|| groups[start..end].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generics_are_stripped_around_operators_and_arrows() {
        for (name, expected) in [
            ("ns::Table<std::pair<int, char> >::get[abi:cxx11]<char>", "ns::Table::get"),
            ("app::with_function::<fn() -> u64>", "app::with_function"),
            ("ns::Less<(1>2), (1)<(2)>::operator<", "ns::Less::operator<"),
            ("std::operator<< <char>", "std::operator<<"),
            ("Pointer<int>::operator-><long>", "Pointer::operator->"),
            ("cooperator<int>::run", "cooperator::run"),
        ] {
            assert_eq!(strip_generics(name), expected);
        }
    }

    #[test]
    fn signatures_are_stripped_from_demangled_names() {
        for (name, expected) in [
            ("std::pair<int, int> const& ns::get<int>(char, int) const", Some("ns::get<int>")),
            ("(anonymous namespace)::Flag::operator bool() const", Some("(anonymous namespace)::Flag::operator bool")),
            ("run() const::{lambda(int)#1}::operator()(int)", Some("run() const::{lambda(int)#1}::operator()")),
            ("(anonymous namespace)::counter", None),
            ("parse", None),
        ] {
            assert_eq!(strip_signature(name).as_deref(), expected);
        }
    }
}
