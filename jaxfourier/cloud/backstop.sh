# A TPU VM's startup script, which root runs at every boot. It deletes a TPU that has no sweep and
# no launcher. backstop.py puts the variables above this.
[[ $HOSTNAME != *-w-[1-9]* ]] || exit 0 # Worker 0 acts for all.
mkdir -p "$folder" && chmod 777 "$folder" && cd "$folder" || exit
rm -f probe.log may-delete

# Asks the REST API to delete a queued resource, prints its answer, and succeeds if it accepted.
# The gcloud of TPU images may be too old to have this command.
delete() { # URL
    # --disable ignores a .curlrc, which could make curl print the token.
    local curl=(curl --disable --silent --show-error --max-time 25) credentials answer
    local token_pattern='"access_token" *: *"([^"]+)"'
    credentials=$("${curl[@]}" --fail --noproxy '*' --header 'Metadata-Flavor: Google' "$token_url")
    if [[ ! $credentials =~ $token_pattern ]]; then
        echo "The metadata server gave no access token for the VM's service account."
        return 1
    fi
    # printf is a shell builtin, so the token is on no command line.
    answer=$(printf 'Authorization: Bearer %s\n' "${BASH_REMATCH[1]}" |
        "${curl[@]}" --header @- --request DELETE --write-out '\nHTTP %{http_code}' "$1?force=true")
    echo "$answer"
    [[ $answer == *'HTTP 200' ]]
}

# The probe deletes a name that does not exist: a caller without rights is not told so.
check_right() {
    until [[ -e may-delete ]]; do
        delete "$absent_url" >probe.new 2>&1
        [[ $(<probe.new) != *NOT_FOUND* ]] || touch may-delete
        mv probe.new probe.log
        [[ -e may-delete ]] || sleep 20
    done
}

# worker.sh makes `launch`, a link to its own folder.
in_use() {
    [[ -e launch/heard ]] && return
    [[ -e launch/busy.lock ]] && ! flock --shared --nonblock launch/busy.lock true
}

watch() {
    exec 8>backstop.lock
    flock 8
    check_right 8>&- &
    sleep "$boot_seconds"
    while rm -f launch/heard; sleep "$idle_seconds"; do
        if ! in_use && delete "$resource_url"; then return; fi
    done
}

export -f delete check_right in_use watch
setsid nohup bash -c watch </dev/null >>backstop.log 2>&1 &
