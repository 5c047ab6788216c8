//! Sends bytes over TCP without copying them: the socket gets the pages in which they lie.
//!
//! The kernel reads those pages when it sends them, or when a receiver on this machine reads them. So whoever splices must
//! leave the bytes alone until they have been received, and nobody may trust bytes that were received after that.
//!
//! A receiver that lies about having read them sees whatever comes to lie in those pages later. So it must be trusted.

#![allow(unsafe_code, reason = "`vmsplice` and signal masks have no safe form")]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use rustix::io::Errno;
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice};

/// The room that a pipe asks for. With less, a send only takes more system calls.
const PIPE_BYTES: usize = 1 << 20;

/// The pipe through which pages pass on their way to a socket. It is opened on first use, and is empty between sends.
#[derive(Default)]
pub(crate) struct Splicer {
    pipe: Option<Pipe>,
    /// Whether any receiver may get pages. Otherwise only a process of this user on this machine may.
    pub(crate) trusts_peers: bool,
}

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    fn open() -> Option<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let _ = fcntl_setpipe_size(&writer, PIPE_BYTES);
        Some(Self { reader, writer })
    }
}

impl Splicer {
    pub(crate) fn new(trusts_peers: bool) -> Self {
        Self { pipe: None, trusts_peers }
    }

    /// Frees the pipe's descriptors until the next send.
    #[inline]
    pub(crate) fn close(&mut self) {
        self.pipe = None;
    }

    /// Gives a socket that never blocks the first of `bytes`, and returns how many. It stops where the socket is full, and
    /// where the system refuses, as a sandbox may and as it does for a device's memory. It fails only if the socket has.
    pub(crate) fn send(&mut self, socket: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
        let Some(pipe) = self.pipe.take().or_else(Pipe::open) else { return Ok(0) };
        let mut sent = 0;
        while sent < bytes.len() {
            let rest = [IoSliceRaw::from_slice(&bytes[sent..])];
            // SAFETY: this is the pipe's writing end, so the kernel only reads the bytes.
            let Ok(held @ 1..) = (unsafe { vmsplice(&pipe.writer, &rest, SpliceFlags::NONBLOCK) }) else {
                break;
            };
            match without_sigpipe(|| splice(&pipe.reader, None, socket, None, held, SpliceFlags::NONBLOCK)) {
                Ok(count) if count == held => sent += count,
                // Closing the pipe drops the pages that are left in it.
                Ok(count) => return Ok(sent + count),
                Err(Errno::AGAIN | Errno::INTR | Errno::PERM | Errno::NOSYS | Errno::INVAL) => {
                    return Ok(sent);
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.pipe = Some(pipe);
        Ok(sent)
    }
}

/// Makes a write that has no flag to turn SIGPIPE off. That signal ends a process that has not chosen to ignore it.
fn without_sigpipe<T>(write: impl FnOnce() -> T) -> T {
    let (mut sigpipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigemptyset` initialises the first set, and `pthread_sigmask` the second.
    unsafe {
        libc::sigemptyset(sigpipe.as_mut_ptr());
        libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), before.as_mut_ptr());
    }
    let outcome = write();
    // SAFETY: both sets are initialised, and the other pointers may be null.
    unsafe {
        // A write that has sent a part returns that count, so its outcome does not say whether it has raised the signal.
        libc::sigtimedwait(sigpipe.as_ptr(), null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
    }
    outcome
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Read;
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use super::*;

    fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    }

    #[test]
    fn a_socket_that_fills_up_has_got_exactly_the_bytes_that_were_counted() {
        let (sender, mut receiver) = connection();
        sender.set_nonblocking(true).unwrap();
        socket2::SockRef::from(&sender).set_send_buffer_size(200_000).unwrap();
        let mut bytes = vec![0; 8 << 20];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let (mut splicer, mut received, mut sends) = (Splicer::default(), Vec::new(), 0);
        while received.len() < bytes.len() {
            let count = splicer.send(sender.as_fd(), &bytes[received.len()..]).unwrap();
            receiver.by_ref().take(count as u64).read_to_end(&mut received).unwrap();
            sends += 1;
        }
        drop(sender);
        receiver.read_to_end(&mut received).unwrap();
        assert!(received == bytes && sends > 1);
    }

    #[test]
    fn a_socket_that_can_send_no_more_raises_no_signal() {
        thread_local!(static IS_RAISED: Cell<bool> = const { Cell::new(false) });
        extern "C" fn note_signal(_: libc::c_int) {
            IS_RAISED.set(true);
        }
        // SAFETY: the handler only sets a flag. To other tests the signal is as good as ignored, which it was before.
        unsafe { libc::signal(libc::SIGPIPE, note_signal as *const () as libc::sighandler_t) };
        let (sender, _receiver) = connection();
        sender.shutdown(Shutdown::Write).unwrap();
        let error = Splicer::default().send(sender.as_fd(), &[0; 100]).unwrap_err();
        assert_eq!((error.kind(), IS_RAISED.get()), (io::ErrorKind::BrokenPipe, false));
        assert!(rustix::io::write(&sender, &[0]).is_err() && IS_RAISED.get());
    }
}
