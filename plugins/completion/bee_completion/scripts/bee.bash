_bee() {
    local words found
    read -ra words <<< "${COMP_LINE:0:COMP_POINT}"
    [[ ${COMP_LINE:COMP_POINT-1:1} == " " ]] && words+=("")
    local word=${words[${#words[@]}-1]} files=
    COMPREPLY=()
    while IFS= read -r found; do
        # bash starts a new word at a colon.
        if [[ $found ]]; then COMPREPLY+=("${found#"${word%"${word##*:}"}"}"); else files=1; fi
    done < <("${words[0]}" complete -- "${words[@]:1}" 2>/dev/null)
    [[ $files && ${#COMPREPLY[@]} != 0 ]] || return 0
    while IFS= read -r found; do COMPREPLY+=("$found"); done < <(compgen -f -- "$word")
}
complete -o default -F _bee bee
