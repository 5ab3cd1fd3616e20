//! Requests as ready-made bytes, and just enough of each protocol to read their answers.
//!
//! A client library costs about as much as the server that it talks to, so on one core it could not saturate it.

pub mod grpc;
mod http;
mod resp;

use std::ops::Range;

use memchr::memmem;
use serde_json::{Value, json};

/// In a request's text, stands for a key. Every key is as long, so no length in the request changes.
pub const KEY: &str = "################";
/// Stands for a random id.
pub const ID: &str = "@@@@@@@@@@@@@@@@";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Http,
    Resp,
    Grpc,
}

#[derive(Clone, Debug)]
pub struct Template {
    protocol: Protocol,
    bytes: Vec<u8>,
    keys_at: Vec<usize>,
    ids_at: Vec<usize>,
}

#[derive(Clone, Debug)]
pub enum Keys {
    /// Any of this many, at random.
    Among(u64),
    /// Each of these once, after which the load ends.
    Each(Range<u64>),
}

/// The answer to one request.
#[derive(Debug, PartialEq)]
pub struct Answer {
    /// Which of its connection's requests, counting from 0.
    pub number: u64,
    pub refusals: u64,
}

/// How many bytes were read, and the answer that they complete, if they do. `None` until more bytes arrive.
type Step = anyhow::Result<Option<(usize, Option<Answer>)>>;

/// One connection's side of the protocol.
#[derive(Default)]
pub struct Wire {
    sent: u64,
    answered: u64,
    grpc: grpc::Streams,
}

/// The body of a check for a key.
pub fn check(resource: &str, amount: u64) -> Value {
    let mut check = json!({"resource": resource, "labels": {"tenant": KEY}});
    if amount != 1 {
        check["amount"] = amount.into();
    }
    check
}

pub fn key_text(number: u64) -> [u8; KEY.len()] {
    std::array::from_fn(|place| b"0123456789abcdef"[(number >> (60 - 4 * place)) as usize & 15])
}

impl Template {
    fn new(protocol: Protocol, bytes: Vec<u8>) -> Template {
        let [keys_at, ids_at] = [KEY, ID].map(|mark| memmem::find_iter(&bytes, mark).collect());
        Template { protocol, bytes, keys_at, ids_at }
    }

    pub fn batch(check: &Value, size: usize) -> Template {
        Template::post("/v1/check/batch", &json!({"checks": vec![check; size]}))
    }

    /// What a connection must say before anything else.
    pub fn greeting(&self) -> Vec<u8> {
        if self.protocol == Protocol::Grpc { grpc::preface() } else { Vec::new() }
    }

    /// How many decisions one request asks for.
    pub fn decisions(&self) -> u64 {
        self.keys_at.len() as u64
    }

    fn fill(&self, keys: &mut Keys, random: &mut fastrand::Rng, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&self.bytes);
        let mut put = |at: usize, number| out[start + at..][..KEY.len()].copy_from_slice(&key_text(number));
        for &at in &self.keys_at {
            let key = match keys {
                Keys::Among(count) => random.u64(..*count),
                // The last batch is filled up with keys from past the end.
                Keys::Each(range) => {
                    range.start += 1;
                    range.start - 1
                }
            };
            put(at, key);
        }
        self.ids_at.iter().for_each(|&at| put(at, random.u64(..)));
    }
}

impl Keys {
    pub fn is_exhausted(&self) -> bool {
        matches!(self, Keys::Each(range) if range.is_empty())
    }
}

impl Wire {
    /// Appends a request to `out`, and gives its number.
    pub fn send(&mut self, request: &Template, keys: &mut Keys, random: &mut fastrand::Rng, out: &mut Vec<u8>) -> u64 {
        if request.protocol == Protocol::Grpc {
            grpc::open_stream(self.sent, request.bytes.len(), out);
        }
        request.fill(keys, random, out);
        self.sent += 1;
        self.sent - 1
    }

    /// Reads from the start of `input`. What the protocol must say in return goes to `out`.
    pub fn read(&mut self, request: &Template, input: &[u8], out: &mut Vec<u8>) -> Step {
        let in_order = match request.protocol {
            Protocol::Http => http::read(input)?,
            Protocol::Resp => resp::read(input)?,
            Protocol::Grpc => return self.grpc.read(input, out),
        };
        Ok(in_order.map(|(length, refusals)| {
            self.answered += 1;
            (length, Some(Answer { number: self.answered - 1, refusals }))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_in_a_batch_gets_the_next_key() {
        let (batch, mut keys, mut out) = (Template::batch(&check("api", 1), 2), Keys::Each(255..257), Vec::new());
        Wire::default().send(&batch, &mut keys, &mut fastrand::Rng::with_seed(1), &mut out);
        let text = String::from_utf8(out).unwrap();
        assert!(text.contains("\"00000000000000ff\"") && text.contains("\"0000000000000100\""), "{text}");
        assert!(keys.is_exhausted() && batch.decisions() == 2);
    }

    #[test]
    fn an_answer_counts_only_once_it_is_whole_and_an_error_is_never_a_decision() {
        let (post, command) = (Template::post("/", &json!({})), Template::command(&["PING"]));
        let read = |request, text: &str| Wire::default().read(request, text.as_bytes(), &mut Vec::new());
        let refused = "HTTP/1.1 429 No\r\nContent-Length: 17\r\n\r\n{\"allowed\":false}";
        for (request, text) in [(&post, refused), (&command, "*2\r\n:0\r\n:15\r\n")] {
            assert!((0..text.len()).all(|length| read(request, &text[..length]).unwrap().is_none()));
            assert_eq!(read(request, text).unwrap(), Some((text.len(), Some(Answer { number: 0, refusals: 1 }))));
        }
        assert!(read(&post, "HTTP/1.1 404 No\r\ncontent-length: 0\r\n\r\n").is_err());
        assert!(read(&command, "-NOSCRIPT\r\n").is_err());
    }
}
