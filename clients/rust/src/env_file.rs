//! Files of `KEY=value` lines, read as a shell or systemd reads them, but with nothing expanded.

use std::collections::BTreeMap;

/// An error is the number of a line that cannot be read. It holds no text, which may be a password.
pub(crate) fn parse(text: &str) -> Result<BTreeMap<String, String>, usize> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut settings = BTreeMap::new();
    for (number, line) in (1usize..).zip(text.split(['\n', '\r'])) {
        let Some((key, rest)) = line.split_once('=') else { continue };
        let words = shlex::split(&format!("{}={}", key.trim_end(), rest.trim_start()));
        let mut value = None;
        for word in words.ok_or(number)? {
            if let Some((key, first)) = word.split_once('=').filter(|(key, _)| is_key(key)) {
                value = Some(settings.entry(key.into()).insert_entry(first.to_owned()).into_mut());
            } else if let Some(value) = &mut value {
                // To systemd, a value with no quotes goes on to the end of its line.
                value.extend([" ", &word]);
            }
        }
    }
    Ok(settings)
}

fn is_key(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_means_the_same_however_it_was_saved_or_quoted() {
        let clean = parse("URL=nats://a:1\nPASSWORD=#p=$w\nCA=/my files/ca\n").unwrap();
        assert_eq!((&*clean["PASSWORD"], &*clean["CA"]), ("#p=$w", "/my files/ca"));
        for text in [
            "\u{feff}URL=nats://a:1\r\nPASSWORD=#p=$w\r\nCA=/my files/ca",
            "URL=nats://a:1\rPASSWORD=#p=$w\rCA=/my\\ files/ca\r",
            "# Ann's: A=b\n  export URL=\"nats://a:1\" # it's ours\n\nPASSWORD = '#p=$w' \nCA='/my files/ca'",
            "URL=nats://a:1 PASSWORD='#p=$w' CA=\"/my files/ca\"",
        ] {
            assert_eq!(parse(text).as_ref(), Ok(&clean), "{text:?}");
        }
        assert_eq!(parse("URL=a\r\nPASSWORD='open\r\n"), Err(2));
    }
}
