//! Translation of user and group ids.

/// A user namespace's map of ids. The default maps every id to itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IdMap(Option<Vec<(u32, u32, u32)>>);

impl IdMap {
    /// From `(inside, outside, count)` ranges, as in `/proc/PID/uid_map`.
    pub fn new(ranges: impl IntoIterator<Item = (u32, u32, u32)>) -> Self {
        Self(Some(ranges.into_iter().collect()))
    }

    pub(crate) fn inside(&self, id: u32) -> Option<u32> {
        self.translate(id, |&(inside, outside, count)| (outside, inside, count))
    }

    pub(crate) fn outside(&self, id: u32) -> Option<u32> {
        self.translate(id, |&range| range)
    }

    fn translate(&self, id: u32, orient: impl Fn(&(u32, u32, u32)) -> (u32, u32, u32)) -> Option<u32> {
        let shift = |(from, to, count): (u32, u32, u32)| to.checked_add(id.checked_sub(from).filter(|&n| n < count)?);
        let translated = match &self.0 {
            Some(ranges) => ranges.iter().map(orient).find_map(shift),
            None => Some(id),
        };
        // To the kernel, -1 means "no id".
        translated.filter(|&id| id != u32::MAX)
    }
}
