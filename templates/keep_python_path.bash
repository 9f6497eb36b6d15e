# bash reads this, through BASH_ENV, before each script of a job. Scripts often overwrite
# PYTHONPATH, and the job's Python finds Leverbook's step timer through it.
[ -z "${LEVERBOOK_BASH_ENV-}" ] || [ ! -r "$LEVERBOOK_BASH_ENV" ] || . "$LEVERBOOK_BASH_ENV"

_leverbook_programs=(python python3 torchrun accelerate deepspeed srun mpirun)
_leverbook_wrapped=()

_leverbook_put_first() {
  case ${PYTHONPATH-}: in
    "$LEVERBOOK_CODE":*) export PYTHONPATH ;;
    *) export PYTHONPATH=$LEVERBOOK_CODE${PYTHONPATH:+:$PYTHONPATH} ;;
  esac
}

_leverbook_before_command() {
  [[ -n ${LEVERBOOK_CODE-} && ${FUNCNAME[1]-} != _leverbook_* ]] || return 0
  _leverbook_put_first
  if [[ ${_leverbook_wrapped[*]-} ]]; then
    unset -f "${_leverbook_wrapped[@]}"
    _leverbook_wrapped=()
  fi
  # In `PYTHONPATH=src python ...` the value exists only once the command has begun, so for
  # that one command the program is a function.
  if [[ $BASH_COMMAND == *PYTHONPATH=*" "* && $BASH_COMMAND != export* ]]; then
    local name
    for name in "${_leverbook_programs[@]}"; do
      declare -F "$name" >/dev/null && continue
      eval "$name() { { _leverbook_put_first; } 2>/dev/null; command $name \"\$@\"; }"
      _leverbook_wrapped+=("$name")
    done
  fi
}

# The argument keeps `$_` as it was, and the redirection keeps this out of `set -x`.
set -o functrace
trap '{ _leverbook_before_command "$_"; } 2>/dev/null' DEBUG
