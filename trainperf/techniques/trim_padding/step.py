from trainperf.techniques.trim_padding.wrapper import trim_padding as trim_padding
