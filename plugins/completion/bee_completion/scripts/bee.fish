complete -c bee -a '(bee complete -- (commandline -opc)[2..] (commandline -ct)"" 2>/dev/null)'
