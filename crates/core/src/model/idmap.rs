//! Maps between the ids inside a user namespace and outside it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What the kernel shows for an id that has no mapping.
pub const OVERFLOW_ID: u32 = 65534;

/// One line of a `uid_map` or `gid_map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IdRange {
    /// The first id inside the namespace.
    pub inside: u32,
    /// The id that it is outside.
    pub outside: u32,
    /// How many ids follow that rule.
    pub count: u32,
}

impl IdRange {
    /// Maps `count` ids from `inside` onwards to those from `outside` onwards.
    pub fn new(inside: u32, outside: u32, count: u32) -> Self {
        Self { inside, outside, count }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IdMap(pub Vec<IdRange>);

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IdMaps {
    pub uids: IdMap,
    pub gids: IdMap,
}

impl IdMap {
    pub fn identity() -> Self {
        Self(vec![IdRange::new(0, 0, u32::MAX)])
    }

    /// Reads the text of a `uid_map`.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let words = text.split(|byte| byte.is_ascii_whitespace() || *byte == 0).filter(|word| !word.is_empty());
        let numbers: Vec<u32> = words.map(crate::text::number).collect::<Option<_>>()?;
        let (lines, []) = numbers.as_chunks() else { return None };
        Some(Self(lines.iter().map(|&[inside, outside, count]| IdRange::new(inside, outside, count)).collect()))
    }

    pub fn outside(&self, id: u32) -> Option<u32> {
        self.outside_range(id, 1)
    }

    pub fn inside(&self, id: u32) -> Option<u32> {
        self.inverse().outside(id)
    }

    fn outside_range(&self, first: u32, count: u32) -> Option<u32> {
        self.0.iter().find_map(|range| {
            let offset = first.checked_sub(range.inside)?;
            (offset.checked_add(count)? <= range.count).then(|| range.outside.checked_add(offset))?
        })
    }

    pub fn inverse(&self) -> Self {
        Self(self.0.iter().map(|range| IdRange::new(range.outside, range.inside, range.count)).collect())
    }

    /// This map followed by `outer`; `None` unless each range lies within one of `outer`'s, as the kernel demands.
    pub fn then(&self, outer: &Self) -> Option<Self> {
        let through = |range: &IdRange| {
            Some(IdRange::new(range.inside, outer.outside_range(range.outside, range.count)?, range.count))
        };
        self.0.iter().map(through).collect::<Option<_>>().map(Self)
    }

    /// The same ids, as a process inside sees them.
    pub fn seen_from_inside(&self) -> Self {
        Self(self.0.iter().map(|range| IdRange::new(range.inside, range.inside, range.count)).collect())
    }

    /// The same mapping in order, and in as few ranges as it can have.
    fn simplified(&self) -> Self {
        let mut ranges = self.0.clone();
        ranges.sort();
        ranges.dedup_by(|next, last| {
            let end = |start: u32| start.checked_add(last.count);
            let adjoins = (end(last.inside), end(last.outside)) == (Some(next.inside), Some(next.outside));
            last.count = last.count.saturating_add(if adjoins { next.count } else { 0 });
            adjoins
        });
        Self(ranges)
    }

    /// The inside id to act as: root if there is one.
    pub fn first_inside(&self) -> Option<u32> {
        self.0.iter().map(|range| range.inside).min()
    }
}

impl IdMaps {
    pub fn identity() -> Self {
        Self { uids: IdMap::identity(), gids: IdMap::identity() }
    }

    pub fn inverse(&self) -> Self {
        Self { uids: self.uids.inverse(), gids: self.gids.inverse() }
    }

    pub fn then(&self, outer: &Self) -> Option<Self> {
        Some(Self { uids: self.uids.then(&outer.uids)?, gids: self.gids.then(&outer.gids)? })
    }

    pub fn seen_from_inside(&self) -> Self {
        Self { uids: self.uids.seen_from_inside(), gids: self.gids.seen_from_inside() }
    }

    /// Whether both map every id alike, however their ranges are cut and ordered.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.uids.simplified(), self.gids.simplified()) == (other.uids.simplified(), other.gids.simplified())
    }
}

/// As `--map-users` takes it.
impl fmt::Display for IdMap {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let ranges = self.0.iter().map(|range| format!("{}:{}:{}", range.inside, range.outside, range.count));
        out.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for IdMaps {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "users {} groups {}", self.uids, self.gids)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_translate_up_to_the_edge_of_a_range() {
        let map = IdMap::parse(b"  0 1000 1\n 1 100000 65536\n").unwrap();
        assert_eq!([0, 1, 65536, 65537].map(|id| map.outside(id)), [Some(1000), Some(100000), Some(165535), None]);
        assert_eq!([1000, 999].map(|id| map.inside(id)), [Some(0), None]);
    }

    #[test]
    fn a_nested_map_is_made_relative_to_its_parent() {
        let (outer, nested) = (IdMap::parse(b"0 100000 65536").unwrap(), IdMap::parse(b"7 100005 2").unwrap());
        assert_eq!(nested.then(&outer.inverse()), IdMap::parse(b"7 5 2"));
        assert_eq!(IdMap::parse(b"0 99999 2").unwrap().then(&outer.inverse()), None);
    }

    #[test]
    fn maps_are_alike_however_they_are_cut() {
        let maps = |text: &[u8]| IdMaps { uids: IdMap::parse(text).unwrap(), gids: IdMap::identity() };
        assert!(maps(b"5 1005 5 0 1000 2 2 1002 3").is_like(&maps(b"0 1000 10")));
        assert!(!maps(b"0 1000 5 5 1006 5").is_like(&maps(b"0 1000 10")));
    }

    #[test]
    fn overflowing_ranges_map_nothing() {
        assert_eq!(IdMap(vec![IdRange::new(0, u32::MAX, 5)]).outside(3), None);
    }
}
