//! Messages and file descriptors between mountsnap's own processes.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Error, ErrorKind, Result};

const MOST_FDS: usize = 8;

pub struct Channel(UnixStream);

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let (one, other) = UnixStream::pair().cannot(|| "make a socket pair")?;
        Ok((Self(one), Self(other)))
    }

    pub fn try_clone(&self) -> Result<Self> {
        self.0.try_clone().map(Self).cannot(|| "duplicate a socket")
    }

    /// Ends the conversation, even if a forked child holds a copy of this end.
    pub fn hang_up(self) {
        // It fails only if the other end has gone already.
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }

    /// Lets the other end see the end of our messages, while we still read its own.
    pub fn fall_silent(&self) {
        // It fails only if the other end has gone already.
        let _ = self.0.shutdown(std::net::Shutdown::Write);
    }

    /// Waits until every holder of the other end has closed it.
    pub fn await_end(&self) {
        // With no events asked for, only a hang-up ends the wait. If it cannot begin, there is no other way to wait.
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::empty())], None));
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> Result<()> {
        self.write(message, fds).cannot(|| "write to a helper process")
    }

    fn write(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let framed = [&(body.len() as u64).to_le_bytes()[..], &body].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(Errno::TOOMANYREFS.into());
        }
        let mut rest = &framed[..];
        while !rest.is_empty() {
            let sent = retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL))?;
            rest = &rest[sent..];
            control.clear();
        }
        Ok(())
    }

    /// The next message, or `None` once every holder of the other end has closed it.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        match self.read() {
            Err(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
                Ok(None)
            }
            other => other.map(Some).cannot(|| "read from a helper process"),
        }
    }

    fn read<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut length = [0; 8];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got = retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        (&self.0).read_exact(&mut length[got.bytes..])?;
        let mut body = vec![0; u64::from_le_bytes(length) as usize];
        (&self.0).read_exact(&mut body)?;
        if got.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        Ok((serde_json::from_slice(&body)?, fds))
    }

    /// Sends the outcome of a request.
    pub fn answer<T: Serialize>(&self, outcome: Result<(T, Vec<OwnedFd>)>) -> Result<()> {
        match outcome {
            Ok((value, fds)) => self.send(&Ok::<_, Error>(value), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()),
            Err(error) => self.send(&Err::<T, _>(error), &[]),
        }
    }

    /// Receives what the other end passed to [`Self::answer`].
    pub fn outcome<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let (outcome, fds) = self.receive::<Result<T>>()?.ok_or_else(ended_early)?;
        Ok((outcome?, fds))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn ended_early() -> Error {
    Error::new(ErrorKind::System, "a helper process ended before its work was done")
        .remedy("see whether it was killed or ran out of memory")
}

/// The descriptors of a message that carries exactly `N`.
pub fn exactly<const N: usize>(fds: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
    fds.try_into().map_err(|_| ended_early())
}
