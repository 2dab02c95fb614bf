# shellcheck shell=bash
# Builds the client packages and installs them outside the checkout. Source it with $repo, and an empty folder
# in $work.
: "${repo:?}" "${work:?}"

python=$work/venv/bin/python
export npm_config_audit=false npm_config_fund=false npm_config_update_notifier=false npm_config_loglevel=error

mkdir "$work"/{source,app}
# Building from a copy proves that nothing ignored is needed, and leaves the checkout as it is.
tar -C "$repo" -c --exclude={node_modules,dist,gen,.venv,src/sidework/v1,errors.py} proto clients/{python,typescript} |
  tar -C "$work/source" -x

# Puts a conda-forge package on PATH, for a machine whose own is missing or too old.
provide() {
  micromamba create --yes --quiet --prefix "$work/${1%=*}" --override-channels --channel conda-forge "$1"
  PATH="$work/${1%=*}/bin:$PATH"
}

# Makes $python.
make_venv() {
  python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || provide python=3.11
  python3 -m venv "$work/venv"
}

# install_python [EXTRAS]: installs the package for $python, and ends in its source folder.
install_python() {
  cd "$work/source/clients/python" || return
  "$python" -m pip install --quiet build
  # The wheel is built from the source archive, so this checks both.
  "$python" -m build --outdir "$work/dist" . &>"$work/build.log" || { cat "$work/build.log" && return 1; }
  "$python" -m pip install --quiet "$(echo "$work"/dist/*.whl)${1:-}"
}

# install_typescript FILE...: installs the package in $work/app, and compiles the files there.
install_typescript() {
  local source=$work/source/clients/typescript
  { command -v npm && node -e 'const [a, b] = process.versions.node.split("."); process.exit(a * 100 + +b < 2019 ? 1 : 0)'; } \
    &>/dev/null || provide nodejs=20
  cd "$source" || return
  npm ci --ignore-scripts
  npm pack --pack-destination "$work"
  cp "$@" "$work/app"
  cd "$work/app" || return
  echo '{"private": true, "type": "module"}' >package.json
  npm install --ignore-scripts --prefer-offline "$work"/sidework-*.tgz @types/node@20 @grpc/grpc-js @bufbuild/protobuf
  "$source/node_modules/.bin/tsc" --strict --skipLibCheck --module nodenext --target es2023 --types node ./*.ts
}
