//! The user namespaces of the restored tree.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use crate::error::{Context, Result};
use crate::kernel::namespace;
use crate::kernel::process::fds_from_child;
use crate::kernel::procfs::Proc;
use crate::model::{Snapshot, UserId};
use crate::plan::Identity;

pub struct Users(HashMap<UserId, OwnedFd>);

impl Users {
    /// Makes them, parents first, with `joined` as the tree's own if given. Without privilege, this process enters that one.
    pub fn make(proc: &Proc, snapshot: &Snapshot, identity: &Identity, mut joined: Option<OwnedFd>) -> Result<Self> {
        let mut users = Self(HashMap::new());
        for user in &snapshot.users {
            let create = || namespace::create_user(proc, &user.maps, user.setgroups);
            let made = match (joined.take_if(|_| Some(user.id) == identity.top), identity.foreign(user.parent)) {
                (Some(joined), _) => Ok(joined),
                (None, None) => create(),
                (None, parent) => {
                    fds_from_child(|| users.enter(proc, parent).and_then(|()| Ok([create()?]))).map(|[made]| made)
                }
            };
            let made = made.cannot(|| format!("make a user namespace with {}", user.maps));
            users.0.insert(
                user.id,
                made.map_err(|error| error.remedy("choose other ids with --map-users and --map-groups"))?,
            );
            users.enter(proc, identity.base.filter(|base| *base == user.id))?;
        }
        Ok(users)
    }

    pub fn get(&self, user: Option<UserId>) -> Option<&OwnedFd> {
        self.0.get(&user?)
    }

    pub fn enter(&self, proc: &Proc, user: Option<UserId>) -> Result<()> {
        self.get(user).map_or(Ok(()), |user| namespace::enter_user(proc, user))
    }
}
