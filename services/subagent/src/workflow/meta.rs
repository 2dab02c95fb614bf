//! Reads a script's `export const meta = {...}` without running anything.

use serde_json::Value;

const LONGEST: usize = 256 << 10;
const DEEPEST: usize = 32;

pub struct Meta {
    pub name: String,
    pub description: String,
    pub when_to_use: String,
    pub phases: Vec<String>,
}

/// The meta, and the script as a function's body with every line where it was.
pub fn read(script: &str) -> Result<(Meta, String), String> {
    let script = script.trim_start_matches('\u{feff}');
    let script = script.strip_prefix("#!").map_or_else(|| script.to_owned(), |rest| format!("//{rest}"));
    let export = skip_comments(&script);
    let literal = ["export", "const", "meta", "="]
        .into_iter()
        .try_fold(export, |rest, token| rest.strip_prefix(token).map(skip_comments));
    let literal = literal
        .filter(|rest| rest.starts_with('{'))
        .ok_or("the first statement must be `export const meta = { name, description }`")?;
    let line = script[..script.len() - literal.len()].matches('\n').count() + 1;
    let impure = |why: String| {
        format!("line {line}: meta must be a pure literal, with no variables, calls, spreads or interpolation ({why})")
    };
    let value: Value = json5::from_str(&as_json5(literal).map_err(|why| impure(why.into()))?)
        .map_err(|error| impure(error.to_string()))?;

    let text = |value: &Value| value.as_str().unwrap_or_default().trim().to_owned();
    let required = |field: &str| {
        Some(text(&value[field]))
            .filter(|text| !text.is_empty())
            .ok_or(format!("line {line}: meta.{field} must be text, and not empty"))
    };
    let phases = value["phases"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|phase| text(phase.get("title").unwrap_or(phase)))
        .collect();
    let meta = Meta {
        name: required("name")?,
        description: required("description")?,
        when_to_use: text(&value["whenToUse"]),
        phases,
    };
    let at = script.len() - export.len();
    Ok((meta, format!("{}      {}", &script[..at], &script[at + "export".len()..])))
}

fn skip_comments(mut rest: &str) -> &str {
    loop {
        rest = rest.trim_start();
        let end = if rest.starts_with("//") {
            Some(rest.find(['\n', '\r']).unwrap_or(rest.len()))
        } else {
            rest.strip_prefix("/*").map(|inner| inner.find("*/").map_or(rest.len(), |at| at + 4))
        };
        let Some(end) = end else { return rest };
        rest = &rest[end..];
    }
}

/// The object literal that `source` begins with. JSON5 is JavaScript's literals less backticks, so those become quotes.
fn as_json5(source: &str) -> Result<String, &'static str> {
    let (mut rest, mut literal, mut depth, mut quote) = (source, String::new(), 0, None);
    while literal.len() < LONGEST && depth <= DEEPEST {
        rest = if quote.is_none() { skip_comments(rest) } else { rest };
        let mut characters = rest.chars();
        let character = characters.next().ok_or("it is not closed")?;
        match (quote, character) {
            (Some(_), '\\') => literal.extend([character].into_iter().chain(characters.next())),
            (Some('`'), '$') if rest.starts_with("${") => return Err("it has `${`"),
            (Some('`'), '"' | '\n') => literal.extend(character.escape_default()),
            (Some('`'), '\r') => {}
            (_, '"' | '\'' | '`') if quote.is_none_or(|open| open == character) => {
                quote = quote.xor(Some(character));
                literal.push(if character == '`' { '"' } else { character });
            }
            _ => literal.push(character),
        }
        if quote.is_none() {
            depth = (depth + usize::from("{[".contains(character))).saturating_sub("}]".contains(character).into());
        }
        if depth == 0 {
            return Ok(literal);
        }
        rest = characters.as_str();
    }
    Err("it is longer than 256 KiB or nests more than 32 levels deep")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::read;

    #[test]
    fn takes_every_literal_and_keeps_the_lines() {
        let script = "\u{feff}// a }\r\n/* b */ export const meta = {\r\n  name: 'it\\'s', // }\r\n  \"description\": `say \"hi\"\r\n}`,\r\n  phases: [{ title: 'One', },], n: -1.5,\r\n}\r\nreturn 1";
        let (meta, body) = read(script).unwrap();
        assert_eq!((meta.name.as_str(), meta.description.as_str()), ("it's", "say \"hi\"\n}"));
        assert_eq!(meta.phases, ["One"]);
        assert!(!body.contains("export") && body.lines().count() == script.lines().count());
    }

    #[test]
    fn refuses_whatever_would_have_to_run() {
        for value in ["name", "f()", "`${x}`", "'a' + 'b'", "[...x]", &"/* ".repeat(1_000_000), &"[".repeat(100_000)] {
            let fault = read(&format!("\nexport const meta = {{ name: 'n', description: {value} }}")).err().unwrap();
            assert!(fault.starts_with("line 2: meta must be a pure literal"), "{fault}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_any_meta_is_refused_or_leaves_every_line_in_place(
            parts in prop::collection::vec(prop::sample::select(vec![
                "a", ":", ",", "{", "}", "[", "]", "'", "\"", "`", "${", "\\", "//", "/*", "*/", "\n", "\r", "é", "\u{2028}", " ", "1", ", b: 'x'",
            ]), 0..12),
        ) {
            let script = format!("export const meta = {{ name: 'n', description: 'd'{} }}\nreturn 1", parts.concat());
            if let Ok((_, body)) = read(&script) {
                prop_assert_eq!(body, script.replacen("export", "      ", 1));
            }
        }
    }
}
