"""A gcloud that plays a scenario, and runs ssh commands with bash in a folder for each worker.

With `curl` as its first argument, it is the workers' curl instead. It opens no connection.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

ROOT = os.environ.get("STAND_IN_ROOT")
TOKEN = "ya29.STAND-IN_SECRET"
FLAGS = {
    "create": {
        "node-id",
        "accelerator-type",
        "runtime-version",
        "labels",
        "spot",
        "reserved",
        "valid-until-duration",
        "metadata-from-file",
    },
    "describe": {"format"},
    "node": {"format"},
    "delete": {"force", "async"},
    "scp": {"worker"},
    "ssh": {"worker", "command"},
}
ALPHA_FLAGS = {"reservation", "provisioning-model", "max-run-duration"}


def destroy_workers(root=ROOT):
    """End the detached processes that the stand-in setsid recorded, and drop the disks."""
    with suppress(FileNotFoundError):
        with open(f"{root}/detached") as file:
            groups = file.read().split()
        os.remove(f"{root}/detached")
        for group in groups:
            with suppress(ProcessLookupError):
                os.killpg(int(group), signal.SIGKILL)
    shutil.rmtree(f"{root}/workers", ignore_errors=True)


def homes(world, worker):
    numbers = range(world["workers"]) if worker == "all" else [int(worker)]
    for number in numbers:
        os.makedirs(home := f"{ROOT}/workers/{number}", exist_ok=True)
        yield number, home


def variables(home, number):
    """As on a real VM, none of the launcher's variables arrive."""
    own = {"HOME": home, "WORKER": str(number), "HOSTNAME": f"t1v-n-0a1b2c3d-w-{number}"}
    return {"PATH": os.environ["PATH"], "STAND_IN_ROOT": ROOT, **own}


def boot(world):
    """Every worker runs the startup script when the request is granted."""
    resource = world["resource"]
    if resource and resource["states"][0] == "ACTIVE" and (script := resource.pop("startup", None)):
        save(world)
        for number, home in homes(world, "all") if world["runs_startup"] else ():
            subprocess.run(["bash", "-c", script], env=variables(home, number), check=True)


def describe_project(world, verb):
    if world["roles"] is None:
        sys.exit("ERROR: PERMISSION_DENIED")
    account = "1-compute@developer.gserviceaccount.com"
    bindings = [{"role": role, "members": [f"serviceAccount:{account}"]} for role in world["roles"]]
    bindings.append({"role": "roles/owner", "members": ["user:me@example.com"]})
    policy = verb == "get-iam-policy"
    print(json.dumps({"bindings": bindings} if policy else {"defaultServiceAccount": account}))


def act(world, verb, names, flags):
    resource = world["resource"]
    if verb == "create":
        if resource:
            sys.exit("ERROR: ALREADY_EXISTS")
        states = world["lives"].pop(0) if world["lives"] else ["ACTIVE"]
        world["resource"] = {"states": states, "labels": dict([flags["labels"].split("=")])}
        with open(flags["metadata-from-file"].removeprefix("startup-script=")) as file:
            world["resource"] |= {"startup": file.read(), "name": names[0]}
        world["resource"] |= {"project": flags["project"], "zone": flags["zone"]}
        return
    if not resource:
        sys.exit(f"ERROR: NOT_FOUND: Resource '{names[0]}' was not found")
    states = resource["states"]
    if verb == "describe":
        state = {"state": states.pop(0) if len(states) > 1 else states[0]}
        if state["state"] == "FAILED":
            state["failedData"] = {"error": {"message": "no capacity"}}
        node = {"labels": resource["labels"]}
        print(json.dumps({"state": state, "tpu": {"nodeSpec": [{"node": node}]}}))
    elif verb == "node":
        print(json.dumps({"state": "READY", "health": "HEALTHY"} | resource.get("node", {})))
    elif verb == "delete":
        if states[0] in ("PROVISIONING", "SUSPENDING") or "force" not in flags:
            sys.exit(f"ERROR: cannot delete when the state is {states[0]}")
        world["resource"] = None
        if "async" not in flags:  # The caller is then one of the workers.
            destroy_workers()
    elif states[0] != "ACTIVE":
        sys.exit(f"ERROR: the TPU is {states[0]}")
    elif resource.get("node"):
        sys.exit("ERROR: connection timed out")
    elif verb == "scp":
        if world["workers"] > 1 and os.environ.get("SSH_AUTH_SOCK") == "an agent with other keys":
            sys.exit("ERROR: SSH Key is not present in the SSH agent.")
        for _, home in homes(world, flags["worker"]):
            shutil.copy(names[0], f"{home}/{names[1].partition(':')[2]}")
    else:
        shells = []
        for number, home in homes(world, flags["worker"]):
            command = ["bash", "-c", flags["command"]]
            shells.append(subprocess.Popen(command, cwd=home, env=variables(home, number)))
        if status := max(shell.wait() for shell in shells):
            sys.exit(status)


def play(world, arguments):
    names = [argument for argument in arguments if not argument.startswith("--")]
    flags = dict(flag[2:].partition("=")[::2] for flag in arguments if flag.startswith("--"))
    if names[0] == "alpha":
        names, flags = names[1:], {key: flags[key] for key in flags.keys() - ALPHA_FLAGS}
    if names == ["config", "get-value", "project"]:
        print(world["project"])
        return
    if names[:2] in (["projects", "get-iam-policy"], ["compute", "project-info"]):
        world["calls"].append({"step": "roles", "arguments": arguments})
        return describe_project(world, names[1])
    verb = "node" if names[2:4] == ["tpu-vm", "describe"] else names[3]
    group = "tpu-vm" if verb in ("ssh", "scp", "node") else "queued-resources"
    assert names[:3] == ["compute", "tpus", group]
    assert {"zone", "project"} <= set(flags) <= FLAGS[verb] | {"zone", "project", "quiet"}
    step = verb
    if verb == "ssh":
        words = flags["command"].split()
        step = words[2] if words[0] == "bash" else "unpack"
    world["calls"].append({"step": step, "arguments": arguments})

    assert len(world["calls"]) < 500, "The launcher never ends."
    events = world["events"].get(step)
    event = events.pop(0) if events else None
    if event == "fail":
        sys.exit("ERROR: connection refused")
    if event == "hang":
        save(world)
        time.sleep(60)
    if event == "preempt":
        world["resource"]["states"] = ["SUSPENDING", "SUSPENDING", "SUSPENDED"]
        destroy_workers()
    if event == "vanish":
        world["resource"] = None
        destroy_workers()
    if isinstance(event, dict):
        world["resource"]["node"] = event
    if event == "new disk":
        destroy_workers()
    if event == "taken":
        world["resource"] = {"states": ["ACTIVE"], "labels": {}}
    if event in ("SIGINT", "SIGTERM", "SIGHUP"):
        save(world)
        os.kill(os.getppid(), getattr(signal, event))
        time.sleep(0.05)
    act(world, verb, names[4:], flags)
    if event == "lose the answer":
        sys.exit("ERROR: connection reset")


def save(world):
    with open(f"{ROOT}/world.{os.getpid()}", "w") as file:
        json.dump(world, file)
    os.replace(file.name, f"{ROOT}/world.json")


def answer_deletion(world, url):
    """Return the REST API's HTTP status and error. A refusal saves nothing, since the launcher
    may be calling too."""
    if sys.stdin.read() != f"Authorization: Bearer {TOKEN}\n":
        return 401, {"status": "UNAUTHENTICATED"}
    if not world["may_delete"]:
        return 403, {"status": "PERMISSION_DENIED", "message": "'tpu.nodes.delete' denied"}
    name, project, zone = (world["resource"][key] for key in ("name", "project", "zone"))
    parent = f"https://tpu.googleapis.com/v2/projects/{project}/locations/{zone}/queuedResources/"
    assert url.startswith(parent)
    requested, _, query = url.removeprefix(parent).partition("?")
    if requested != name:
        return 404, {"status": "NOT_FOUND"}
    flags = [f"--zone={zone}", f"--project={project}", "--async"]
    flags += ["--force"] * (query == "force=true")
    try:
        play(world, ["compute", "tpus", "queued-resources", "delete", name, *flags])
    except SystemExit as error:
        return 503, {"status": "UNAVAILABLE", "message": str(error)}
    finally:
        save(world)
    return 200, None


def curl(world, arguments):
    with open(f"{ROOT}/curl.log", "a") as file:
        print(*arguments, file=file)
    url = arguments[-1]
    if url.endswith("/computeMetadata/v1/instance/service-accounts/default/token"):
        assert "Metadata-Flavor: Google" in arguments
        if not world["has_token"]:
            sys.exit("curl: (22) The requested URL returned error: 404")
        print(json.dumps({"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"}))
        return
    assert {"DELETE", "@-"} <= set(arguments)
    status, error = answer_deletion(world, url)
    ending = arguments[arguments.index("--write-out") + 1].replace("\\n", "\n")
    print(json.dumps({"error": error} if error else {"done": False}), end="")
    print(ending.replace("%{http_code}", str(status)), end="")


if __name__ == "__main__":
    with open(f"{ROOT}/world.json") as file:
        world = json.load(file)
    if sys.argv[1] == "curl":
        sys.exit(curl(world, sys.argv[2:]))
    if "WORKER" in os.environ:  # The gcloud of a TPU image has this command only under `alpha`.
        sys.exit("ERROR: (gcloud.compute.tpus) Invalid choice: 'queued-resources'.")
    try:
        play(world, sys.argv[1:])
    finally:
        save(world)
        boot(world)
