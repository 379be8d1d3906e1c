# shellcheck shell=bash disable=SC2154 # variables are shared within scripts/compare
# Taking turns, and writing down what came of them. A measurement is a command line in a string.

heading='' shown='' failed=''

report() { jq -L benchmarks "${@:2}" "include \"report\"; $1"; }

# Says whether the row with this title is to be measured.
wanted() {
    [[ $1 =~ $only ]] || return 1
    [[ ! $list ]] || { echo "$section: $1"; return 1; }
}

# take_turns MEASUREMENT... sets $samples to a JSON array with a list of figures for each round.
take_turns() {
    local round measurement figure figures all=()
    for ((round = 0; round < rounds; round++)); do
        figures=()
        for measurement; do
            figure=$($measurement) || figure=''
            if [[ ! $figure =~ ^-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?$ ]]; then
                echo "compare: no figure from \"$measurement\"" >&2
                samples='[]' failed=yes
                return
            fi
            figures+=("$figure")
        done
        all+=("[$(IFS=,; echo "${figures[*]}")]")
    done
    samples="[$(IFS=,; echo "${all[*]}")]"
}

# row TITLE UNIT TARGET OURS [PEER THEIRS]. TARGET, such as "<= 1.5" or "", is for the ratio to the
# peer, or without a peer for the figure itself.
row() {
    wanted "$1" || return 0
    take_turns "$4" "${@:6}"
    report row -cn --arg section "$heading" --arg title "$1" --arg unit "$2" --arg target "$3" \
        --arg peer "${5-}" --argjson samples "$samples" >>"$work/rows"
    [[ $shown == "$heading" ]] || report table_head -rn --arg section "$heading"
    shown=$heading
    tail -n 1 "$work/rows" | report table_line -r
}

# point PLOT BYTES [SERIES MEASUREMENT]...
point() {
    wanted "$1, $2 B" || return 0
    local plot=$1 bytes=$2 series=() measurements=()
    shift 2
    while (($#)); do series+=("$1") measurements+=("$2"); shift 2; done
    take_turns "${measurements[@]}"
    jq -cn -L benchmarks --arg plot "$plot" --argjson bytes "$bytes" --argjson samples "$samples" \
        'include "report"; points' --args "${series[@]}" >>"$work/points"
}

describe_machine() {
    echo "$(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo), $(nproc) processors, Linux $(uname -r)"
}

write_results() {
    touch "$work/rows" "$work/points"
    [[ -s $work/rows || -s $work/points || $failed ]] || die "no row matches \"$only\""
    jq -n --arg date "$(date -u +%F)" --arg machine "$(describe_machine)" --argjson rounds "$rounds" \
        --slurpfile rows "$work/rows" --slurpfile points "$work/points" \
        '{$date, $machine, $rounds, $rows, $points}' >"$out/results.json"
    report page -r <"$out/results.json" >"$out/results.md"
    rm -f "$out/sizes.png"
    if [[ -s $work/points ]]; then
        { report plot_data -r <"$out/results.json"; cat benchmarks/sizes.gnuplot; } | gnuplot >"$out/sizes.png"
    fi
    printf '\nThe results are in %s, after %d s.\n' "$out" "$SECONDS" >&2
    [[ ! $failed ]] || die "some measurements failed"
}
