"""AMD's Composable Kernel library as a provider, where `ck4inductor` is installed."""
