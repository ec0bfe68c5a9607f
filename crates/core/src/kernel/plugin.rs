//! CRIU's mount plugins, through their C interface.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::plugin::{Plugin, Stage};
use crate::text::Text;

type Init = unsafe extern "C" fn(c_int) -> c_int;
type Exit = unsafe extern "C" fn(c_int, c_int);
type Dump = unsafe extern "C" fn(*mut c_char, c_int) -> c_int;
type Restore = unsafe extern "C" fn(c_int, *mut c_char, *mut c_char, *mut c_int) -> c_int;

const NEWEST_VERSION: c_uint = 0x200;
const DUMP_SLOT: usize = 4;
const RESTORE_SLOT: usize = 5;

/// The layout of `CR_PLUGIN_DESC`.
#[repr(C)]
struct Descriptor {
    name: *const c_char,
    init: Option<Init>,
    exit: Option<Exit>,
    version: c_uint,
    hook_count: c_uint,
    hooks: [*const c_void; 0],
}

static IMAGE_DIRECTORY: AtomicI32 = AtomicI32::new(-1);

/// Plugins call this, so a program that loads them must export it.
#[unsafe(no_mangle)]
extern "C" fn criu_get_image_dir() -> c_int {
    IMAGE_DIRECTORY.load(Ordering::Relaxed)
}

struct CriuPlugin {
    name: String,
    init: Option<Init>,
    exit: Option<Exit>,
    dump: Option<Dump>,
    restore: Option<Restore>,
    _library: Library,
}

/// Loads every `*.so` in `directory` as a CRIU plugin, which runs its code.
///
/// Plugins that call `criu_get_image_dir` need the program to be linked with
/// `-Wl,--export-dynamic-symbol=criu_get_image_dir`.
pub fn load_criu_plugins(directory: &Path) -> Result<Vec<Arc<dyn Plugin>>> {
    let name = Text::from(directory);
    if cfg!(target_feature = "crt-static") {
        return Err(Error::new(ErrorKind::Unsupported, format!("cannot load the plugins in {name:?}"))
            .cause("this is a static build, which cannot load shared objects")
            .remedy("use a dynamically linked build"));
    }
    let list = || std::fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut paths = list().cannot(|| format!("list the plugins in {name:?}"))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "so"));
    paths.sort();
    paths.iter().map(|path| Ok(Arc::new(CriuPlugin::load(path)?) as _)).collect()
}

impl CriuPlugin {
    fn load(path: &Path) -> Result<Self> {
        let name = Text::from(path).to_string();
        let refuse =
            |why: String| Error::new(ErrorKind::Argument, format!("cannot load the plugin \"{name}\"")).cause(why);
        // SAFETY: the operator named this code. Its symbols are taken to have the types that CRIU documents, and they
        // are used only while the library stays loaded.
        unsafe {
            let library = Library::open(Some(path), RTLD_LAZY)
                .map_err(|error| refuse(std::error::Error::source(&error).unwrap_or(&error).to_string()))?;
            let Ok(descriptor) = library.get::<*const Descriptor>(c"CR_PLUGIN_DESC").map(|symbol| *symbol) else {
                return Ok(Self {
                    dump: library.get(c"cr_plugin_dump_ext_mount").ok().map(|symbol| *symbol),
                    restore: library.get(c"cr_plugin_restore_ext_mount").ok().map(|symbol| *symbol),
                    init: library.get(c"cr_plugin_init").ok().map(|symbol| *symbol),
                    exit: library.get(c"cr_plugin_fini").ok().map(|symbol| *symbol),
                    name,
                    _library: library,
                });
            };
            let Descriptor { init, exit, version, hook_count, .. } = *descriptor;
            if version > NEWEST_VERSION {
                return Err(refuse(format!("it is for version {version:#x} of CRIU's interface")));
            }
            let hooks = std::slice::from_raw_parts(
                (&raw const (*descriptor).hooks).cast::<*const c_void>(),
                hook_count as usize,
            );
            let hook = |slot: usize| hooks.get(slot).copied().unwrap_or(std::ptr::null());
            let dump = std::mem::transmute::<*const c_void, Option<Dump>>(hook(DUMP_SLOT));
            let restore = std::mem::transmute::<*const c_void, Option<Restore>>(hook(RESTORE_SLOT));
            Ok(Self { name, init, exit, dump, restore, _library: library })
        }
    }
}

fn stage_number(stage: Stage) -> c_int {
    if stage == Stage::Dump { 0 } else { 2 }
}

/// Whether a hook took the mount.
fn claimed(result: Option<c_int>) -> io::Result<bool> {
    match result {
        Some(0..) => Ok(true),
        Some(error) if error != -libc::ENOTSUP => Err(io::Error::from_raw_os_error(error.saturating_neg())),
        _ => Ok(false),
    }
}

/// Hooks are given strings that they may write to.
fn writable(parts: &[&[u8]]) -> io::Result<Vec<u8>> {
    Ok(CString::new(parts.concat())?.into_bytes_with_nul())
}

impl Plugin for CriuPlugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn begin(&self, stage: Stage, images: BorrowedFd) -> io::Result<()> {
        IMAGE_DIRECTORY.store(images.as_raw_fd(), Ordering::Relaxed);
        // SAFETY: see `load`.
        match self.init.map(|init| unsafe { init(stage_number(stage)) }) {
            None | Some(0) => Ok(()),
            Some(result) => Err(io::Error::other(format!("its init function returned {result}"))),
        }
    }

    fn dump(&self, id: u32, mountpoint: &Path, _images: BorrowedFd) -> io::Result<bool> {
        let mut mountpoint = writable(&[b".", mountpoint.as_os_str().as_bytes()])?;
        // SAFETY: see `load`; the string ends in NUL and outlives the call.
        claimed(self.dump.map(|dump| unsafe { dump(mountpoint.as_mut_ptr().cast(), id as c_int) }))
    }

    fn restore(&self, id: u32, target: &Path, _images: BorrowedFd) -> io::Result<bool> {
        let (mut target, mut old_root) = (writable(&[target.as_os_str().as_bytes()])?, writable(&[b"/"])?);
        let (target, old_root, mut is_file) = (target.as_mut_ptr().cast(), old_root.as_mut_ptr().cast(), 0);
        // SAFETY: see `load`; the strings end in NUL and outlive the call.
        claimed(self.restore.map(|restore| unsafe { restore(id as c_int, target, old_root, &mut is_file) }))
    }

    fn end(&self, stage: Stage, succeeded: bool) {
        // SAFETY: see `load`. The plugin may have used stdio, which the exit of a forked child does not flush.
        unsafe {
            self.exit.inspect(|exit| exit(stage_number(stage), if succeeded { 0 } else { -1 }));
            libc::fflush(std::ptr::null_mut());
        }
    }
}
