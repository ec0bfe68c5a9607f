//! The calls into libc and libdeflate, the choice of instructions, and the crate's only `unsafe`.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{CString, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;
use std::sync::Mutex;

struct Task<'a> {
    work: &'a (dyn Fn() + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Task<'_> {
    fn run(&self, work: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            *crate::crew::lock(&self.panic) = Some(panic);
        }
    }
}

extern "C" fn thread_main(task: *mut c_void) -> *mut c_void {
    // SAFETY: `with_threads` passes a `Task`, which it keeps alive until this thread is joined.
    let task = unsafe { &*task.cast::<Task>() };
    task.run(task.work);
    ptr::null_mut()
}

/// Runs `work` on up to `count` new threads and `own_work` on this one, joins them, and passes on any panic.
///
/// `std::thread` takes a process-wide lock, which a forked child may have inherited in its locked state.
pub(crate) fn with_threads(count: usize, work: &(dyn Fn() + Sync), own_work: impl FnOnce()) {
    const STACK_BYTES: usize = 1 << 20;
    let task = Task { work, panic: Mutex::new(None) };
    let argument = ptr::from_ref(&task).cast_mut().cast();
    let mut threads = Vec::with_capacity(count);
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: the attributes and each thread id are used only once libc has initialised them. `Task` is `Sync`, and
    // nothing between here and the joins unwinds.
    unsafe {
        if libc::pthread_attr_init(attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
            for _ in 0..count {
                let mut thread = MaybeUninit::uninit();
                if libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), thread_main, argument) != 0 {
                    break;
                }
                threads.push(thread.assume_init());
            }
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    task.run(own_work);
    for thread in threads {
        // SAFETY: the thread was started above, and is joined once.
        unsafe { libc::pthread_join(thread, ptr::null_mut()) };
    }
    if let Some(panic) = crate::crew::lock(&task.panic).take() {
        resume_unwind(panic);
    }
}

/// Whether `name` matches the shell pattern.
pub(crate) fn glob_matches(pattern: &[u8], name: &[u8]) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else { return false };
    // SAFETY: both are NUL-terminated, and outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}

/// Runs `work`, compiled for BMI2 where the processor has it. That reaches only the code that is inlined into it.
#[inline(never)]
pub(crate) fn with_bit_instructions<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "bmi1,bmi2,lzcnt")]
        fn with_bmi2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("lzcnt") {
            // SAFETY: the processor has these features.
            return unsafe { with_bmi2(work) };
        }
    }
    work()
}

/// Sets bit 0 of each of `pages` to whether that page of the file, counted from `offset`, is in memory.
pub(crate) fn resident_pages(fd: BorrowedFd, offset: u64, pages: &mut [u8]) -> io::Result<()> {
    let len = pages.len() * rustix::param::page_size();
    let offset = offset.try_into().map_err(|_| io::ErrorKind::FileTooLarge)?;
    // SAFETY: the mapping is new, is never touched, and is removed again. `pages` has a byte for each of its pages.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, libc::MAP_SHARED, fd.as_raw_fd(), offset);
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let result =
            if libc::mincore(start, len, pages.as_mut_ptr()) == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
        libc::munmap(start, len);
        result
    }
}

/// libdeflate's decompressor. That of the `libdeflater` crate does not tell where a stream ended.
pub(crate) struct Inflater(ptr::NonNull<libdeflate_sys::libdeflate_decompressor>);

// SAFETY: a decompressor belongs to no thread, and is used only through `&mut self`.
unsafe impl Send for Inflater {}

impl Default for Inflater {
    fn default() -> Self {
        // SAFETY: the call has no preconditions.
        Self(ptr::NonNull::new(unsafe { libdeflate_sys::libdeflate_alloc_decompressor() }).expect("out of memory"))
    }
}

impl Inflater {
    /// The length of the content, if all of `stream` is one deflate stream and that fits in `out`.
    pub fn inflate(&mut self, stream: &[u8], out: &mut [u8]) -> Option<usize> {
        let (mut read, mut written) = (0, 0);
        // SAFETY: the decompressor is live, and each pointer is valid for the length that goes with it.
        let result = unsafe {
            libdeflate_sys::libdeflate_deflate_decompress_ex(
                self.0.as_ptr(),
                stream.as_ptr().cast(),
                stream.len(),
                out.as_mut_ptr().cast(),
                out.len(),
                &mut read,
                &mut written,
            )
        };
        (result == libdeflate_sys::libdeflate_result_LIBDEFLATE_SUCCESS && read == stream.len()).then_some(written)
    }
}

impl Drop for Inflater {
    fn drop(&mut self) {
        // SAFETY: it is live, and is not used again.
        unsafe { libdeflate_sys::libdeflate_free_decompressor(self.0.as_ptr()) }
    }
}
