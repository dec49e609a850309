"""Stands in for gcloud. A slice is a folder, and `ssh` runs its command with bash in that folder.

Installing is replaced by a `python` that records its arguments and ends as `plan` says.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

cloud, words = Path(os.environ["FAKE_CLOUD"]), sys.argv[1:]
action, home = words[3], cloud / "slice"
options = dict(word[2:].split("=", 1) for word in words if word[:2] == "--" and "=" in word)
with open(cloud / "calls", "a") as calls:
    calls.write(json.dumps(words) + "\n")

JOB = f"""#!{sys.executable}
import json, pathlib, sys
cloud = pathlib.Path({str(cloud)!r})
(cloud / "arguments").write_text(json.dumps(sys.argv[1:]))
ending, *later = (cloud / "plan").read_text().split()
(cloud / "plan").write_text(" ".join(later))
if ending == "preempted":
    (cloud / "slice/state").write_text("PREEMPTED")
sys.exit(int(ending) if ending.isdecimal() else 75)
"""

if action == "create":
    home.mkdir()
    (home / "state").write_text("READY")
    (home / "label").write_text(options["labels"].split("=")[1])
elif not home.exists():
    sys.exit("ERROR: NOT_FOUND: Resource was not found")
elif action == "describe":
    print((home / "state").read_text(), (home / "label").read_text(), sep="\t")
elif action == "delete":
    shutil.rmtree(home)
elif action == "scp":
    shutil.copy(words[4], cloud / "bundle.tar.gz")
elif "uv venv" in options["command"]:
    (python := home / "bilm-jax/venv/bin/python").parent.mkdir(parents=True)
    python.write_text(JOB)
    python.chmod(0o755)
else:
    shell = ["bash", "-c", options["command"]]
    sys.exit(subprocess.run(shell, env=os.environ | {"HOME": str(home)}).returncode)
