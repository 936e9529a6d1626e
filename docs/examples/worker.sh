#!/usr/bin/env bash
# A worker that knows only the core of ../protocol/specification.md. Needs bash 4, jq and coreutils.
#
#     worker.sh HOST PORT RANK NNODES
#
# It joins, idles until a stop is requested, and then calls `finish`, which is its only collective.
# It prints the verdict, and exits with 0 if that is `finished` or `shutdown`. It reads NAME,
# TIMEOUT and SILENCE_TIMEOUT, and finds the secret where the library does. It has no config and
# speaks no TLS.

set -u
host=${1-} port=${2-} rank=${3-} nnodes=${4-}
name=${NAME-} secret=${TRIO_REPLICA_SECRET-} timeout=${TIMEOUT-300} silence=${SILENCE_TIMEOUT-10}

die() { echo "$*" >&2; exit 1; }
[[ "$port $rank $nnodes $timeout $silence" =~ ^([1-9][0-9]*( |$)){5}$ ]] ||
    die "usage: [TIMEOUT=300] [SILENCE_TIMEOUT=10] $0 HOST PORT RANK NNODES (whole numbers from 1)"
command -v jq >/dev/null || die "$0 needs jq: install it with your package manager"

[[ ${TRIO_REPLICA_NO_SECRET-} != 1 || -z $secret ]] ||
    die "both TRIO_REPLICA_SECRET and TRIO_REPLICA_NO_SECRET=1 are set; unset one of them"

# Call this once the leader listens. If it shares our home, it has made the file by then.
find_secret() {
    local own=${XDG_CONFIG_HOME-}
    [[ $own == /* ]] || own=~/.config
    own+=/trio-replica/secret
    if [[ -z $secret ]]; then
        [[ $(ls -lL "$own" 2>/dev/null) == -r??------* ]] && secret=$(<"$own") ||
            die "copy the leader's secret to $own, with mode 600, or set TRIO_REPLICA_SECRET"
    fi
    secret=${secret#$'\xef\xbb\xbf'} # Some editors begin a file with this mark.
    while [[ $secret == *[$'\r\n'] ]]; do secret=${secret%?}; done
}

trap '' PIPE # A failed send is no loss: the verdict may be waiting to be read.
send() { printf '%s\n' "$1" >&3; } 2>/dev/null
field() { jq -r "$1" <<<"$line" 2>/dev/null; }
show() { jq -ac "$1" <<<"$line"; } # As JSON, so that a peer's text cannot drive the terminal.

# HMAC-SHA256 by hand, because `openssl dgst -hmac` would show the secret to `ps`.
sha256() { sha256sum | cut -c1-64; }
xor() { for ((i = 0; i < ${#1}; i += 2)); do printf '\\x%02x' $((0x${1:i:2} ^ $2)); done; }
hmac() {
    local key inner
    key=$(printf %s "$secret" | od -An -v -tx1 | tr -d ' \n')
    ((${#key} <= 128)) || key=$(printf %s "$secret" | sha256)
    while ((${#key} < 128)); do key+=00; done
    inner=$(printf %b%s "$(xor "$key" 0x36)" "$1" | sha256)
    printf %b%b "$(xor "$key" 0x5c)" "$(xor "$inner" 0)" | sha256
}

# Sends $1, and reads the leader's answer into $line. Fails if the stream ends or time is up.
answer_seconds=10
ask() {
    local seconds=$((timeout - SECONDS + 1))
    ((seconds < answer_seconds)) || seconds=$answer_seconds
    ((seconds > 0)) || return
    send "$1"
    line=
    until [[ $line ]]; do
        read -r -t "$seconds" line <&3 2>/dev/null && continue
        (($? > 128)) && ((answer_seconds *= 2)) # The leader may only be slow: allow more next time.
        return 1
    done
    [[ $(field .type) != refused ]] || die "refused: $(show '{reason, detail}')"
}

prove_secret() {
    local nonce terms
    nonce=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
    ask "{\"type\":\"hello\",\"version\":1,\"rank\":$rank,\"nonce\":\"$nonce\"}" || return
    [[ $(field .type) == challenge ]] || die "the leader did not ask for the secret"
    terms="$rank $nonce $(field .nonce)"
    ask "{\"type\":\"proof\",\"mac\":\"$(hmac "trio-replica 1 dialler $terms")\"}" || return
    [[ $(field .mac) == "$(hmac "trio-replica 1 leader $terms")" ]] ||
        die "the leader does not know the secret"
}

handshake() {
    [[ ${TRIO_REPLICA_NO_SECRET-} == 1 ]] || { find_secret && prove_secret; } || return
    ask "$(jq -nc --arg host "$HOSTNAME" --arg name "$name" "{type: \"join\", version: 1,
        rank: $rank, nnodes: $nnodes, pid: $$, silence_timeout: $silence, \$host, \$name}")" || return
    [[ $(field .type) =~ ^(seated|wait)$ ]] || return
    # Each read sends a beat first and lasts a tick at most. So beats need no timer of their own.
    tick_ms=$(field "[.silence_timeout, $silence] | min * 250 + 1 | floor")
    tick=$(field "$tick_ms / 1000")
}

# Reads the next line into $line, or says in $loss why there is none.
receive() {
    local part quiet_ms=0
    line=
    while ((quiet_ms < (silence + excused) * 1000)); do
        send '{"type":"beat"}'
        if IFS= read -r -t "$tick" part <&3 2>/dev/null; then
            line+=$part
            return
        elif (($? <= 128)); then
            loss=disconnected
            return 1
        fi
        line+=$part
        if [[ -n $part ]]; then quiet_ms=0; else ((quiet_ms += tick_ms)); fi
    done
    loss=silent
    return 1
}

# Returns only if the leader is lost before assembly, or says to try again.
follow() {
    local phase=seated excused=0
    while receive; do
        case $(field .type) in
        beat | pong | roll | wait | seated) ;;
        ping) send "$(show '{type: "pong", token}')" ;;
        hush) excused=$(field '.seconds | ceil') ;;
        retry) return ;;
        refused) die "refused: $(show '{reason, detail}')" ;;
        timed_out) die "timed out: $(show '{missing}')" ;;
        assembled) [[ $phase == seated ]] && phase=running && echo "assembled: $(show '{id, attempt}')" ;;
        stop) send '{"type":"call","op":"finish"}' ;;
        call_failed) send '{"type":"leave","kind":"raised","detail":"it can only finish"}' ;;
        end)
            echo "verdict: $(show '{kind, rank, detail: (.detail // "")}')"
            [[ $(field .kind) =~ ^(finished|shutdown)$ ]]
            exit
            ;;
        *) [[ $line != *[![:space:]]* ]] || { loss=protocol && break; } ;;
        esac
        if [[ $phase == seated ]] && ((SECONDS > timeout)); then
            phase=giving_up && send '{"type":"give_up"}'
        fi
    done
    [[ $phase == running ]] || return
    [[ $loss == disconnected ]] || send "{\"type\":\"leave\",\"kind\":\"$loss\"}"
    echo "verdict: {\"kind\":\"$loss\",\"rank\":0,\"detail\":\"the leader is lost\"}"
    exit 1
}

while ((SECONDS <= timeout)); do
    if { exec 3<>"/dev/tcp/$host/$port"; } 2>/dev/null; then
        handshake && follow
        exec 3>&-
    fi
    sleep 0.25
done
die "could not join the leader at $host:$port within $timeout s"
