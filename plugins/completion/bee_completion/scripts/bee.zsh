_bee() {
    local -a found=("${(@f)$($words[1] complete -- "${(@)words[2,CURRENT]}" 2>/dev/null; echo .)}")
    found[-1]=()
    compadd -- $found
    [[ -n $found[-1] ]] || _files
}
compdef _bee bee
