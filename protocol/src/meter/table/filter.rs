//! A Bloom filter that touches one cache line for each key.

/// Two bytes a key give about one false hit in 700.
const KEYS_PER_BUCKET: u64 = 16;
/// 64 MiB. A run of more than 33 million keys gets more false hits, not more memory.
const MAX_BUCKETS: u64 = 1 << 21;
const BUCKET_BYTES: usize = 32;

/// For keys that are 16 bytes of a hash: the first half picks a bucket, and the second a bit in each of its words.
pub(super) struct Filter(pub Vec<u8>);

impl Filter {
    pub fn for_keys(keys: u64) -> Filter {
        Filter(vec![0; keys.div_ceil(KEYS_PER_BUCKET).clamp(1, MAX_BUCKETS) as usize * BUCKET_BYTES])
    }

    pub fn insert(&mut self, key: &[u8]) {
        for (byte, bit) in bits(self.0.len(), key).into_iter().flatten() {
            self.0[byte] |= bit;
        }
    }

    /// A filter that was lost holds everything.
    pub fn may_hold(&self, key: &[u8]) -> bool {
        bits(self.0.len(), key).into_iter().flatten().all(|(byte, bit)| self.0[byte] & bit != 0)
    }
}

fn bits(length: usize, key: &[u8]) -> Option<impl Iterator<Item = (usize, u8)>> {
    let buckets = Some(length / BUCKET_BYTES).filter(|buckets| *buckets > 0)?;
    let (pick, spread) = (u64::from_be_bytes(*key.first_chunk()?), *key.last_chunk::<8>()?);
    let start = ((u128::from(pick) * buckets as u128) >> 64) as usize * BUCKET_BYTES;
    Some((0..8).map(move |word| (start + word * 4 + usize::from(spread[word] >> 3 & 3), 1 << (spread[word] & 7))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_every_key_and_few_others() {
        let (mut random, mut filter) = (fastrand::Rng::with_seed(1), Filter::for_keys(20_000));
        let mut keys = || (0..20_000).map(|_| random.u128(..).to_be_bytes()).collect::<Vec<_>>();
        let (held, others) = (keys(), keys());
        held.iter().for_each(|key| filter.insert(key));
        assert!(held.iter().all(|key| filter.may_hold(key)));
        assert!(others.iter().filter(|key| filter.may_hold(*key)).count() < 60);
        assert!(Filter(Vec::new()).may_hold(&held[0]));
    }
}
