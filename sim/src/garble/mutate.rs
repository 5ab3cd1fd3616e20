//! Small changes to good input, which get much further into a decoder than random bytes do.

use fastrand::Rng;

use crate::fuzz::Dice;

/// Words that sit on the edges of what our text formats allow.
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "", "0", "-1", "1e308", "nan", "inf", "0.0000001", "18446744073709551615", "18446744073709551616",
    "9223372036854775807", "-9223372036854775808", "1125899906842624", "99999999999999999999999999999999999999999",
    "\"", "'", "\\", "*", "**", "/", ",", ":", "=", "[", "]", "[[", "{", "}", "[]", "{}", "null", "true", "\n", "\r\n", "\0",
    "\u{feff}", "\u{202e}", "é", "😀", "µs", "ms", "day", "month", "PiB", "9999-12-31T23:59:59Z", "-009999-01-01T00:00:00Z",
];

/// For the binary encoding, in which a number is one byte, or a marker and then 2, 4, 8 or 16 bytes.
pub fn binary(random: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.pick(&[1, 1, 1, 2, 4]) {
        let Some(at) = random.choice(0..bytes.len()) else { break };
        match random.u8(..10) {
            0 => bytes[at] ^= 1 << random.u8(..8),
            1 => bytes[at] = random.u8(..),
            2 | 3 => bytes[at] = random.u8(..6),
            4 => bytes[at] = bytes[at].wrapping_add(random.pick(&[1, 255])),
            5 => reshuffle(random, &mut bytes, at),
            // One whole number for another, so that what follows still decodes.
            _ => {
                let old_width = bytes[at].checked_sub(251).filter(|marker| *marker < 4).map_or(0, |marker| 2 << marker);
                let marker = random.u8(..4);
                let mut number = vec![0xff; 1 + (2 << marker)];
                (number[0], number[1]) = (251 + marker, random.pick(&[0xff, 0xfe]));
                bytes.splice(at..(at + 1 + old_width).min(bytes.len()), number);
            }
        }
    }
    bytes
}

pub fn text(random: &mut Rng, text: &str) -> String {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..random.pick(&[1, 1, 2, 4]) {
        let Some(at) = random.choice(0..bytes.len()) else { break };
        let is_alike = |byte: &&u8| {
            (byte.is_ascii_digit(), byte.is_ascii_alphabetic())
                == (bytes[at].is_ascii_digit(), bytes[at].is_ascii_alphabetic())
        };
        let word = at - bytes[..at].iter().rev().take_while(is_alike).count()
            ..at + bytes[at..].iter().take_while(is_alike).count();
        match random.u8(..6) {
            0 => bytes[at] = random.u8(..),
            1 => reshuffle(random, &mut bytes, at),
            2 => _ = bytes.splice(at..at, random.pick(WORDS).repeat(random.pick(&[1, 1, 1, 500])).into_bytes()),
            _ => _ = bytes.splice(word, random.pick(WORDS).bytes()),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Cuts the input short, drops a piece, or copies one elsewhere.
fn reshuffle(random: &mut Rng, bytes: &mut Vec<u8>, at: usize) {
    let piece = at..(at + random.usize(1..64)).min(bytes.len());
    match random.u8(..3) {
        0 => bytes.truncate(at),
        1 => _ = bytes.drain(piece),
        _ => {
            let (copy, to) = (bytes[piece].to_vec(), random.usize(..=bytes.len()));
            bytes.splice(to..to, copy);
        }
    }
}
