"""Running a command as an ordinary user, from tests that run as root."""

import os
import pwd

NOBODY = pwd.getpwnam("nobody")


def as_ordinary_user(command):
    """In a user namespace it is `nobody`, with no capabilities, and still reads the Python and files of the tests."""
    if os.getuid():
        return list(command)
    return ["unshare", "--user", f"--map-user={NOBODY.pw_uid}", f"--map-group={NOBODY.pw_gid}", *command]
