//! Choices that an input makes, one byte each. Zero, which is also all that follows the input, is the plainest choice.

use crate::model::{IdMap, IdMaps, IdRange, path};
use crate::text::Text;

pub struct Dice<'a>(std::slice::Iter<'a, u8>);

impl<'a> Dice<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(input.iter())
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.next().map_or(0, |&byte| usize::from(byte) % bound)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub fn maybe<T>(&mut self, odds: usize, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(odds).then(|| make(self))
    }

    pub fn up_to<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    pub fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())].clone()
    }

    pub fn text(&mut self, among: &[&str]) -> Text {
        self.pick(among).into()
    }

    /// `top`, or a path below it. There are few names, so that paths meet.
    pub fn path(&mut self, top: &[u8]) -> Text {
        path::join(top, &self.text(&["a", "b", "", "a/b", "c", "a", "a/a", "b", "b/a/c", "\x1b[2J\n"]))
    }

    /// An absolute path, or now and then one that no kernel gives.
    pub fn any_path(&mut self) -> Text {
        match self.below(40) {
            0..24 => "/".into(),
            24..38 => self.path(b"/"),
            38 => "/0".into(),
            _ => self.text(&["/..", "/a/../..", "/a//b", "/a/", "//", "/a/.", "..", "a", "", "/a\0", "net:[1]"]),
        }
    }

    pub fn id_map(&mut self) -> IdMap {
        let odd = |dice: &mut Self| dice.pick(&[0, 1, 1000, 100_000, u32::MAX - 1, u32::MAX]);
        IdMap(match self.below(8) {
            0..5 => vec![IdRange::new(0, 100_000, 65_536)],
            5 => vec![IdRange::new(0, 1000, 1), IdRange::new(1, 2000, 999)],
            6 => vec![IdRange::new(0, 0, 1001)],
            _ => self.up_to(3, |dice| IdRange::new(odd(dice), odd(dice), odd(dice))),
        })
    }

    pub fn id_maps(&mut self) -> IdMaps {
        let uids = self.id_map();
        IdMaps { gids: self.maybe(8, Self::id_map).unwrap_or_else(|| uids.clone()), uids }
    }
}
