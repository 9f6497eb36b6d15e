# bash reads this, through BASH_ENV, before each script of a job. Scripts often overwrite
# PYTHONPATH, and the job's Python finds Leverbook's step timer through it.
[ -z "${LEVERBOOK_BASH_ENV-}" ] || [ ! -r "$LEVERBOOK_BASH_ENV" ] || . "$LEVERBOOK_BASH_ENV"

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
  [[ $BASH_COMMAND != *PYTHONPATH=*" "* || $BASH_COMMAND == export* ]] || _leverbook_wrap
}

# In `PYTHONPATH=src python ...` the value exists only once the command has begun, so for that
# one command the program is a function.
_leverbook_wrap() {
  local word words
  IFS=' ' read -ra words <<<"${BASH_COMMAND//[\"\{\}]/}"
  for word in "${words[@]}"; do
    [[ $word != '$'[A-Za-z_]* || ${word:1} == *[!A-Za-z0-9_]* ]] || eval "word=\${${word:1}-}"
    [[ $word != *[!A-Za-z0-9_./-]* ]] || continue
    case ${word##*/} in
      python | python3 | python3.* | torchrun | accelerate | deepspeed | srun | mpirun | env | exec)
        declare -F "$word" >/dev/null && continue
        eval "function $word { { _leverbook_words $word \"\$@\"; } 2>/dev/null
          command \"\${_leverbook_command[@]}\"; }"
        _leverbook_wrapped+=("$word")
        ;;
    esac
  done
}

_leverbook_words() {
  local word previous=
  _leverbook_put_first
  _leverbook_command=()
  for word; do
    if [[ $word == PYTHONPATH=* && ${previous##*/} == env ]]; then
      word=PYTHONPATH=$LEVERBOOK_CODE:${word#*=}
    fi
    [[ $word == *=* ]] || previous=$word
    _leverbook_command+=("$word")
  done
}

# The argument keeps `$_` as it was, and the redirection keeps this out of `set -x`.
set -o functrace
trap '{ _leverbook_before_command "$_"; } 2>/dev/null' DEBUG
