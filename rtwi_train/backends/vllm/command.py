"""The command that starts a vLLM server. scripts/serve.sh runs this file, so it imports only the standard library."""

import os
import shutil
import socket
import sys

ENVIRONMENT = os.path.expanduser("~/.local/share/rtwi-train/vllm")  # where scripts/install_vllm.sh puts vLLM
MAX_MODEL_LENGTH = 65_536
OPTIONS = (
    *("--host", "127.0.0.1", "--port", "8000", "--enable-scale-out", "--enable-prefix-caching"),
    *("--logprobs-mode", "raw_logprobs", "--max-logprobs", "21", "--max-model-len", str(MAX_MODEL_LENGTH)),
    *("--enable-lora", "--max-lora-rank", "64"),
    *("--limit-mm-per-prompt", '{"video": 0}', "--mm-processor-kwargs", '{"do_resize": false}'),
)


def find_vllm() -> str:
    """The `vllm` command beside VLLM_PYTHON. Without that variable, the one in `ENVIRONMENT` or on the PATH."""
    if python := os.environ.get("VLLM_PYTHON"):
        found = shutil.which("vllm", path=os.path.dirname(shutil.which(python) or python))
        problem = f"VLLM_PYTHON is {python}, whose environment has no `vllm` command"
    else:
        found = shutil.which("vllm", path=f"{ENVIRONMENT}/bin") or shutil.which("vllm")
        problem = "vLLM was not found. Run scripts/install_vllm.sh, or set VLLM_PYTHON to its environment's Python"
    if not found:
        raise FileNotFoundError(problem)
    return os.path.abspath(found)


def free_port() -> int:
    """One that nothing listens on just now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serve_command(model: str, options: list[str], variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The command and its environment variables. Later options replace earlier ones."""
    vllm = find_vllm()
    # On a CPU, chunked prefill crashes on requests that have a seed.
    on_cpu = ["--no-enable-chunked-prefill"] if variables.get("VLLM_TARGET_DEVICE") == "cpu" else []
    variables = {name: value for name, value in variables.items() if name != "VLLM_PYTHON"}
    variables["PATH"] = os.path.dirname(vllm) + os.pathsep + variables.get("PATH", os.defpath)  # for its build tools
    variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    return [vllm, "serve", model, "--served-model-name", model, *OPTIONS, *on_cpu, *options], variables


if __name__ == "__main__":
    try:
        command, variables = serve_command(sys.argv[1], sys.argv[2:], dict(os.environ))
        os.execve(command[0], command, variables)
    except OSError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
