//! Envoy's `ShouldRateLimit` over HTTP/2. No response header is decoded: the verdict is in the message.

use anyhow::{Context, bail};
use prost::Message;

use super::{Answer, KEY, Protocol, Step, Template};

const PATH: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const FRAME_HEAD: usize = 9;
/// A message's compression flag and length.
const MESSAGE_HEAD: usize = 5;
const WINDOW: u32 = 1 << 24;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GO_AWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

#[derive(Clone, Message)]
pub struct Call {
    #[prost(string, tag = 1)]
    domain: String,
    #[prost(message, repeated, tag = 2)]
    descriptors: Vec<Descriptor>,
}

#[derive(Clone, Message)]
struct Descriptor {
    #[prost(message, repeated, tag = 1)]
    entries: Vec<Entry>,
}

#[derive(Clone, Message)]
struct Entry {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(string, tag = 2)]
    value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Verdict {
    #[prost(int32, tag = 1)]
    overall_code: i32,
}

pub const ALLOWED: Verdict = Verdict { overall_code: 1 };

impl Template {
    pub fn should_rate_limit(domain: &str) -> Template {
        let entries = vec![Entry { key: "tenant".to_owned(), value: KEY.to_owned() }];
        let message = Call { domain: domain.to_owned(), descriptors: vec![Descriptor { entries }] }.encode_to_vec();
        Template::new(Protocol::Grpc, [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat())
    }
}

fn frame_head(length: usize, kind: u8, flags: u8, stream: u32, out: &mut Vec<u8>) {
    out.extend_from_slice(&(length as u32).to_be_bytes()[1..]);
    out.extend_from_slice(&[kind, flags]);
    out.extend_from_slice(&stream.to_be_bytes());
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8], out: &mut Vec<u8>) {
    frame_head(payload.len(), kind, flags, stream, out);
    out.extend_from_slice(payload);
}

pub(super) fn preface() -> Vec<u8> {
    let mut out = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    frame(SETTINGS, 0, 0, &[], &mut out);
    frame(WINDOW_UPDATE, 0, 0, &WINDOW.to_be_bytes(), &mut out);
    out
}

/// Writes all that comes before a message of `length` bytes. The server's own window is not tracked: the calls in
/// flight take a small part of it.
pub(super) fn open_stream(number: u64, length: usize, out: &mut Vec<u8>) {
    let stream = 2 * number as u32 + 1;
    if number == 0 {
        // POST and http, then :path, :authority, content-type and te, each added to HPACK's table.
        let mut block = vec![0x83, 0x86];
        let names: [&[u8]; 4] = [b"\x44", b"\x41", b"\x5f", b"\x40\x02te"];
        for (name, value) in names.into_iter().zip([PATH, "localhost", "application/grpc", "trailers"]) {
            block.extend([name, &[value.len() as u8], value.as_bytes()].concat());
        }
        frame(HEADERS, END_HEADERS, stream, &block, out);
    } else {
        // The same, by their places in the table.
        frame(HEADERS, END_HEADERS, stream, &[0x83, 0x86, 0xc1, 0xc0, 0xbf, 0xbe], out);
    }
    frame_head(length, DATA, END_STREAM, stream, out);
}

#[derive(Default)]
pub(super) struct Streams {
    /// Streams whose message has come and whose trailers have not, and whether they were refused.
    verdicts: Vec<(u32, bool)>,
    window_used: u32,
}

impl Streams {
    pub fn read(&mut self, input: &[u8], out: &mut Vec<u8>) -> Step {
        let Some(&[l0, l1, l2, kind, flags, s0, s1, s2, s3]) = input.first_chunk() else { return Ok(None) };
        let (length, stream) = (u32::from_be_bytes([0, l0, l1, l2]), u32::from_be_bytes([s0, s1, s2, s3]));
        let Some(payload) = input[FRAME_HEAD..].get(..length as usize) else { return Ok(None) };
        let mut answer = None;
        match kind {
            DATA => {
                let verdict = Verdict::decode(payload.get(MESSAGE_HEAD..).context("a message is split")?)?;
                self.verdicts.push((stream, verdict != ALLOWED));
                self.window_used += length;
                if self.window_used > WINDOW / 2 {
                    frame(WINDOW_UPDATE, 0, 0, &std::mem::take(&mut self.window_used).to_be_bytes(), out);
                }
            }
            HEADERS if flags & END_STREAM != 0 => {
                let place = self.verdicts.iter().position(|(other, _)| *other == stream);
                let (_, is_refused) = self.verdicts.swap_remove(place.context("a call failed with no verdict")?);
                answer = Some(Answer { number: u64::from(stream / 2), refusals: is_refused.into() });
            }
            SETTINGS if flags & ACK == 0 => frame(SETTINGS, ACK, 0, &[], out),
            PING if flags & ACK == 0 => frame(PING, ACK, 0, payload, out),
            RESET | GO_AWAY => bail!("the server gave up a stream or the connection: {payload:?}"),
            _ => {}
        }
        Ok(Some((FRAME_HEAD + payload.len(), answer)))
    }
}
