//! Checks that a chained log has not been changed.

use super::View;
use super::log::{Block, Hash, Head, LogId, Stream, hash, hex};
use crate::codec;

/// One node's chain, as this node holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub node: String,
    pub stream: Stream,
    pub records: u64,
    /// Whoever notes this elsewhere can later tell if the whole mesh's copies were rewritten.
    pub hash: String,
    /// The other nodes whose latest word on this chain agrees with it.
    pub confirmed_by: Vec<String>,
    pub fault: Option<String>,
}

/// Walks the chains a slice at a time, as they stood when it began.
pub struct Verifier {
    walks: Vec<Walk>,
    done: Vec<Chain>,
}

struct Walk {
    log: LogId,
    head: Head,
    /// Peers' heads. A chain that was rewritten from some record on is sound in itself, and differs from theirs.
    witnesses: Vec<(String, Head)>,
    reached: u64,
    previous: Option<Hash>,
    chain: Chain,
}

impl Verifier {
    pub fn new(view: &View<'_>, streams: &[Stream]) -> Verifier {
        let walk = |(log, head): (LogId, Head)| {
            let witnesses =
                view.peers.peers.iter().filter_map(|(id, peer)| Some((view.name_of(*id), *peer.heads.get(&log)?)));
            let chain = Chain {
                node: view.name_of(log.writer),
                stream: log.stream,
                records: head.blocks,
                hash: hex(&head.hash.unwrap_or_default()),
                confirmed_by: Vec::new(),
                fault: None,
            };
            Walk { log, head, witnesses: witnesses.collect(), reached: 0, previous: None, chain }
        };
        Verifier {
            walks: streams.iter().flat_map(|stream| view.logs.of_stream(*stream)).map(walk).collect(),
            done: Vec::new(),
        }
    }

    /// Gives the chains once it has walked them all.
    pub fn advance(&mut self, view: &View<'_>) -> Option<Vec<Chain>> {
        for _ in 0..view.config.slice().div_ceil(8) {
            let Some(walk) = self.walks.last_mut() else {
                return Some(self.done.drain(..).rev().collect());
            };
            walk.chain.fault = walk.step(view).err();
            if walk.chain.fault.is_some() || walk.reached == walk.head.blocks {
                self.done.extend(self.walks.pop().map(|walk| walk.chain));
            }
        }
        None
    }
}

impl Walk {
    fn step(&mut self, view: &View<'_>) -> Result<(), String> {
        let number = self.reached;
        let bytes = view.disk.get(&self.log.key(number)).ok_or_else(|| format!("record {number} is missing"))?;
        let block: Block = codec::decode(&bytes).map_err(|_| format!("record {number} cannot be read"))?;
        if block.previous != self.previous {
            return Err(format!("record {} was changed: the next does not follow from it", number.saturating_sub(1)));
        }
        (self.reached, self.previous) = (number + 1, Some(hash(&bytes)));
        if self.reached == self.head.blocks && self.previous != self.head.hash {
            return Err(format!("record {number} was changed: it is not the one last written"));
        }
        for (name, head) in self.witnesses.iter().filter(|(_, head)| head.blocks == number + 1) {
            if head.hash != self.previous {
                return Err(format!("the copy at {name} differs, at or before record {number}"));
            }
            self.chain.confirmed_by.push(name.clone());
        }
        Ok(())
    }
}
