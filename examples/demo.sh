#!/usr/bin/env bash
# Builds mountsnap, makes a sandbox, and then dumps, destroys, restores and compares it. It needs no root.
set -euo pipefail

if [[ -z ${MOUNTSNAP-} ]]; then
    cd "$(dirname "$0")/.."
    cargo build --release --locked --package mountsnap
    MOUNTSNAP=$(realpath "${CARGO_TARGET_DIR:-target}/release/mountsnap")
fi
mountsnap() {
    echo "\$ mountsnap $*"
    "$MOUNTSNAP" "$@"
}

work=$(mktemp -d)
trap 'cat "$work"/*.pid 2>/dev/null | xargs -r kill -KILL; rm -rf "$work"' EXIT
cd "$work"

# A root of its own with the host's programs, a covered tmpfs, two peers and a slave.
cat >sandbox.sh <<'END'
read -r pid _ </proc/self/stat
mkdir root && mount -t tmpfs -o mode=755 root root && cd root
mkdir old proc data peer slave cache
for name in usr bin sbin lib lib64; do
    if [ -L /$name ]; then cp -P /$name .; elif [ -d /$name ]; then mkdir $name && mount --rbind /$name $name; fi
done
mount -t proc proc proc
mount -t tmpfs -o size=64m data data && mount --make-shared data
mount --bind data peer
mount --bind data slave && mount --make-slave slave
head -c 20M /dev/urandom >data/weights && ln data/weights data/link && truncate -s 1T data/sparse
mount -t tmpfs covered cache && echo 'under the other' >cache/note
mount -t tmpfs -o noexec cover cache && echo 'on top' >cache/note
PATH=$PATH:/usr/sbin:/sbin pivot_root . old && cd / && umount -l old
echo "$pid" && exec sleep 3600 >&-
END
as_root=()
((EUID == 0)) || as_root=(--map-root-user)
read -r sandbox < <(exec unshare "${as_root[@]}" --mount --pid --fork sh -e sandbox.sh)
kill -KILL $! # unshare itself, which only waits
echo "$sandbox" >sandbox.pid

mountsnap dump -t "$sandbox" -D image
mountsnap show image
echo "\$ kill -KILL $sandbox"
kill -KILL "$sandbox" && rm sandbox.pid
mountsnap restore -D image --external 'mnt[]' -d --pidfile restored.pid
mountsnap diff image "pid:$(cat restored.pid)"
echo "The restored sandbox is the same as the dumped one."
