//! Task and agent ids: a prefix, a hyphen, then eight of `0-9a-z`.

use crate::{Result, fail};

const ALPHABET: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

pub fn draw(prefix: &str) -> String {
    let number = u64::from_le_bytes(random());
    let suffix: String = (0..8).map(|place| ALPHABET[(number / 36u64.pow(place) % 36) as usize] as char).collect();
    format!("{prefix}-{suffix}")
}

/// 128 random bits in hex, for request ids and tokens.
pub fn unique() -> String {
    hex::encode(random::<16>())
}

pub fn is_prefix(text: &str) -> bool {
    text.len() <= 32 && text.split('-').all(|word| !word.is_empty() && word.bytes().all(|b| ALPHABET.contains(&b)))
}

/// Ids name files, so this comes before any use of one.
pub fn check(field: &str, id: &str) -> Result<()> {
    match id.rsplit_once('-') {
        Some((prefix, suffix)) if is_prefix(prefix) && suffix.len() == 8 && is_prefix(suffix) => Ok(()),
        _ => fail!(
            InvalidArgument,
            "{field} {:?} is malformed; an id is a lower-case prefix, a hyphen and 8 of 0-9a-z, like bash-k3x9a0qz",
            &id[..id.floor_char_boundary(60)]
        ),
    }
}
