"""Changes a folder in every way, and prints what it sees. It needs no torch.

Its output has to be the same on the real disk and in a job's private view.
"""

import errno
import fcntl
import os
import random
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ("a", "b", "c", "link")
HUGE = 1 << 40
SHELL = r"""
set -e
mv run/step-1 run/old; ln -sfn step-2 run/latest; echo 3 > run/tracker; echo more >> run/log
cat run/old/weights run/latest/weights run/log; rm -rf run/step-2 deep
mkdir -p new/x/y; cd new/x; /bin/pwd | tail -c 7; cp -a ../../run/old y/; ls y/old
printf '#!/bin/sh\ncat "$(dirname "$0")/../../run/tracker"\n' > tool; chmod +x tool; ./tool
cd ../../run/old; mv ../old ../older; /bin/pwd | tail -c 6; echo here > mark; cd -P ../..
sed -i s/first/last/ run/log; tar cf all.tar run; tar tf all.tar | sort; rm all.tar
echo through > via/tracker; chmod 600 run/config; touch run/config
"""


def lay_out(top):
    """Make the files that the user is taken to have."""
    texts = {"run/step-1/weights": "one", "run/step-2/weights": "two", "run/log": "first"}
    texts |= {"run/tracker": "2", "run/config": "x", "open": "kept", "linked": "same"}
    texts |= {f"deep/{'d/' * depth}{name}/f": "f" for depth in range(8) for name in "xyz"}
    for first in NAMES[:3]:
        texts |= {f"{area}/{first}/{name}": name for name in "ab" for area in ("r0", "r1", "r2")}
    for name, text in texts.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{text}\n")
    (top / "run/latest").symlink_to("step-1")
    (top / "via").symlink_to(top / "run")
    for area in ("r0", "r1", "r2"):
        (top / area / "link").symlink_to("a")


def contents(top, with_times=False):
    """Return all that is below a folder, by relative path."""
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in (*folders, *files)):
            status = path.lstat()
            held = os.readlink(path).replace(str(top), "") if path.is_symlink() else None
            if stat.S_ISREG(status.st_mode):
                held = path.read_bytes() if status.st_size < HUGE else status.st_size
            times = (status.st_mtime_ns, status.st_ctime_ns) if with_times else ()
            found[str(path.relative_to(top))] = (oct(status.st_mode), held, *times)
    return dict(sorted(found.items()))


def change_at_random(area, seed):
    chance = random.Random(seed)

    def path():
        return "/".join((area, *chance.choices(NAMES, k=chance.randint(1, 3))))

    def write(mode):
        with open(path(), mode) as file:
            return file.write(str(chance.random()))

    changes = (
        lambda: write("w"),
        lambda: write("a"),
        lambda: write("r+"),
        lambda: write("x"),
        lambda: os.mkdir(path()),
        lambda: os.mkdir(path() + "/"),
        lambda: os.rmdir(path()),
        lambda: os.unlink(path()),
        lambda: os.rename(path(), path()),
        lambda: os.rename(path(), path()),
        lambda: os.symlink(chance.choice(NAMES), path()),
        lambda: os.truncate(path(), chance.randint(0, 2)),
        lambda: os.chmod(path(), chance.choice((0o700, 0o755))),
        lambda: sorted(os.listdir(path() + chance.choice(("", "/", "/.")))),
        lambda: Path(path()).read_text(),
        lambda: shutil.rmtree(path()) if chance.random() < 0.2 else None,
    )
    for _ in range(400):
        try:
            print(chance.choice(changes)())
        except OSError as error:
            print(errno.errorcode.get(error.errno))


def change_through_descriptors():
    with open("open") as file, open(f"/proc/self/fd/{file.fileno()}", "w") as again:
        again.write("changed")
    os.link("linked", "second name")
    os.unlink("linked")
    with tempfile.TemporaryFile(dir=".") as file:
        file.write(b"head" + bytes(1 << 20))
        os.pwrite(file.fileno(), b"x" * 10, 1 << 19)
        print(os.pwrite(file.fileno(), bytes(1 << 20), 8))
        print(os.write(file.fileno(), bytes(1 << 20)), os.write(file.fileno(), b"tail"))
        os.posix_fallocate(file.fileno(), 0, 3 << 20)
        data = os.pread(file.fileno(), 4 << 20, 0)
        print(len(data), data.replace(b"\0", b""), data.find(b"tail"))
    with open("lock", "w") as first, open("lock") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("locked")
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("s" * 60)
        server.listen()
        print(client.connect_ex("s" * 60), client.connect_ex("nowhere"))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for top in sys.argv[1:]:
        os.chdir(top)
        print(subprocess.run(["sh", "-c", SHELL], check=False).returncode)
        change_through_descriptors()
        for seed, area in enumerate(("r0", "r1", "r2")):
            change_at_random(area, seed)
        print(*contents(Path(top)).items(), sep="\n")
