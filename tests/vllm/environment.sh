# Sourced by the scripts that run Python beside a vLLM. Each vLLM needs another transformers than .venv has, so it gets
# an environment of its own, which borrows torch, pytest and the built flashcomm from .venv.

repo=$(readlink -f "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../..")
lender=$repo/.venv/bin/python

# Compiling only the modules that get imported, once, is faster than having pip compile them all.
unset PYTHONDONTWRITEBYTECODE

site_packages() {
  "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

# The constraint keeps pip from replacing the borrowed torch with PyPI's, which brings gigabytes of CUDA.
pip_install() {
  "$python" -m pip install --no-compile --constraint <(echo "$torch") "$@" &>"$build/pip.log" ||
    { cat "$build/pip.log" >&2; return 1; }
}

# What a package requires, less the torch and triton packages.
requirements() {
  "$python" -c 'import importlib.metadata, sys; print(*importlib.metadata.requires(sys.argv[1]), sep="\n")' "$1" |
    grep -Ev '^(torch|triton)|extra *=='
}

# use_environment NAME CONTENTS: sets $build to build/NAME and $python to its interpreter. Unless the environment there
# was made for the same CONTENTS, makes it anew, and fills it by the caller's function `install`.
use_environment() {
  build=$repo/build/$1
  python=$build/env/bin/python
  if [[ ! -x $lender ]]; then
    echo "$lender does not exist; run \`make install\` first" >&2
    exit 1
  fi
  mkdir -p "$build"
  {
    flock 9
    torch=torch==$("$lender" -c 'import importlib.metadata; print(importlib.metadata.version("torch"))')
    local contents="$2 $torch $(site_packages "$lender")"
    if [[ $(cat "$build/env/contents" 2>/dev/null) != "$contents" ]]; then
      echo "Installing into $build" >&2
      rm -rf "$build/env" "$build/cache"
      "$lender" -m venv --without-pip "$build/env"
      echo "import site; site.addsitedir('$(site_packages "$lender")')" >"$(site_packages "$python")/lender.pth"
      install
      echo "$contents" >"$build/env/contents"
    fi
  } 9>"$build/lock"

  export PATH=$build/env/bin:$PATH
  export VLLM_CACHE_ROOT=${VLLM_CACHE_ROOT:-$build/cache}
  export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo} VLLM_NO_USAGE_STATS=1
}
