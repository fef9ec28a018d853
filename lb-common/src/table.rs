//! The flow table: records in an array, found through an index, with no lock and no sweeper.
//!
//! The programs and the agent run this same code on the same memory. It rests on three rules:
//!
//! - Only the CPU that turned a record's word `BUSY` writes its tuples or its index entries.
//! - A reader trusts what it copied only if the word still counts the same reuse afterwards.
//! - A tuple is claimed by inserting it and then searching for a rival. Of two claims, at least one sees the other.

use crate::{
    flow::{Record, State, Traits, Upper, Word},
    hash::Hash,
    index::{BUCKET_ENTRIES, Bucket, Entry},
    shared::fence,
    tuple::{Addr, Kind, Ports, Tuple},
};

/// The records of a table for `flows` flows. The spare ones let a short search find room until it is full.
pub const fn records_for(flows: u32) -> u32 {
    flows + flows / 8
}

/// The buckets of a table for `flows` flows: four entries each when it is full.
pub const fn buckets_for(flows: u32) -> u32 {
    flows.div_ceil(2)
}

/// One side of one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(pub u32);

impl Place {
    #[inline(always)]
    pub const fn new(record: u32, side: u32) -> Self {
        Self(record << 1 | side)
    }

    #[inline(always)]
    pub const fn record(self) -> u32 {
        self.0 >> 1
    }

    #[inline(always)]
    pub const fn side(self) -> u32 {
        self.0 & 1
    }

    #[inline(always)]
    pub const fn other(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// A record that held the tuple when its word was `word`.
pub struct Found<'a> {
    pub place: Place,
    pub record: &'a Record,
    pub word: Word,
}

impl Found<'_> {
    /// Whether all that was read from the record since it was found belongs to the same flow.
    #[inline(always)]
    pub fn still_there(&self) -> bool {
        fence();
        Word(self.record.word.get()).same_flow(self.word)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Won,
    /// Another record has the tuple. It may have expired.
    Taken(Place),
    BucketFull,
}

pub trait Table {
    fn seed(&self) -> u64;
    fn bucket(&self, hash: Hash) -> Option<&Bucket>;
    fn record(&self, id: u32) -> Option<&Record>;
    fn upper(&self, id: u32) -> Option<&Upper>;

    /// The tuple that arrives on one side.
    #[inline(always)]
    fn tuple(&self, record: &Record, place: Place, kind: Kind) -> Option<Tuple> {
        let side = &record.sides[place.side() as usize];
        let (mut src, mut dst) = (Addr::v4(side.src.get()), Addr::v4(side.dst.get()));
        if kind.v6() {
            let upper = &self.upper(place.record())?.0[place.side() as usize];
            src = Addr([upper[0].get(), upper[1].get(), upper[2].get(), src.low()]);
            dst = Addr([upper[3].get(), upper[4].get(), upper[5].get(), dst.low()]);
        }
        Some(Tuple { src, dst, ports: Ports(side.ports.get()), kind })
    }

    /// Fills one side of a record that the caller has seized.
    #[inline(always)]
    fn set_tuple(&self, record: &Record, place: Place, tuple: &Tuple) {
        let side = &record.sides[place.side() as usize];
        side.src.set(tuple.src.low());
        side.dst.set(tuple.dst.low());
        side.ports.set(tuple.ports.0);
        if tuple.kind.v6()
            && let Some(upper) = self.upper(place.record())
        {
            let upper = &upper.0[place.side() as usize];
            for word in 0..3 {
                upper[word].set(tuple.src.0[word]);
                upper[word + 3].set(tuple.dst.0[word]);
            }
        }
    }

    /// The first record with this tuple that `wanted` accepts.
    #[inline(always)]
    fn search(&self, hash: Hash, tuple: &Tuple, wanted: impl Fn(Place, Word) -> bool) -> Option<Found<'_>> {
        self.bucket(hash)?.find(
            hash,
            #[inline(always)]
            |value| {
                let place = Place(value);
                let record = self.record(place.record())?;
                let word = Word(record.word.get());
                fence();
                if !wanted(place, word) || Traits(record.traits.get()).kind() != tuple.kind {
                    return None;
                }
                let side = &record.sides[place.side() as usize];
                let mut differs = (side.src.get() ^ tuple.src.low())
                    | (side.dst.get() ^ tuple.dst.low())
                    | (side.ports.get() ^ tuple.ports.0);
                if tuple.kind.v6() {
                    let upper = &self.upper(place.record())?.0[place.side() as usize];
                    for word in 0..3 {
                        differs |=
                            (upper[word].get() ^ tuple.src.0[word]) | (upper[word + 3].get() ^ tuple.dst.0[word]);
                    }
                }
                (differs == 0).then_some(Found { place, record, word })
            },
        )
    }

    #[inline(always)]
    fn find(&self, tuple: &Tuple, now: u64) -> Option<Found<'_>> {
        self.search(Hash::tuple(self.seed(), tuple), tuple, |_, word| word.live(now))
    }

    /// Indexes a side, already filled with `tuple`, unless another record has that tuple.
    #[inline(always)]
    fn claim(&self, place: Place, tuple: &Tuple) -> Claim {
        self.claim_within(place, tuple, BUCKET_ENTRIES)
    }

    /// As [`Self::claim`], in the first `places` of the bucket only.
    #[doc(hidden)]
    #[inline(always)]
    fn claim_within(&self, place: Place, tuple: &Tuple, places: usize) -> Claim {
        let hash = Hash::tuple(self.seed(), tuple);
        let entry = Entry::new(hash, place.0);
        let Some(bucket) = self.bucket(hash) else { return Claim::BucketFull };
        let inserted = bucket.insert_within(entry, places);
        match self.search(hash, tuple, |other, _| other.record() != place.record()) {
            Some(rival) => {
                bucket.remove(place.0);
                Claim::Taken(rival.place)
            }
            None if inserted => Claim::Won,
            None => Claim::BucketFull,
        }
    }

    /// The hash of one side of a record, if that side is indexed.
    #[inline(always)]
    fn indexed_under(&self, record: &Record, place: Place) -> Option<Hash> {
        let traits = Traits(record.traits.get());
        if place.side() == 1 && !traits.path().indexes_reply() {
            return None;
        }
        Some(Hash::tuple(self.seed(), &self.tuple(record, place, traits.kind())?))
    }

    /// Takes one side of a seized record out of the index.
    #[inline(always)]
    fn unindex(&self, record: &Record, place: Place) {
        if let Some(bucket) = self.indexed_under(record, place).and_then(|hash| self.bucket(hash)) {
            bucket.remove(place.0);
        }
    }
}

impl Record {
    /// Makes the record the caller's, if its word is still `seen`. If it was `LIVE`, the caller then unindexes it.
    #[inline(always)]
    pub fn seize(&self, seen: Word) -> bool {
        !seen.busy() && self.word.replace(seen.0, seen.seized().0)
    }

    /// Ends the caller's hold on a seized record, leaving it free or, with a deadline, live.
    #[inline(always)]
    pub fn release(&self, state: State, deadline: u64) {
        let word = Word(self.word.get());
        fence();
        self.word.set(word.with(state, deadline).0);
    }
}
