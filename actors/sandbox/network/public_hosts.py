"""The public hosts that a restricted network reaches by default, on ports 443 and 80.

Every entry is an exact name. With a wildcard, a command could choose a name whose DNS records it controls, and
point it at the local network.
"""

PUBLIC_HOSTS = (
    # Python and conda
    *("pypi.org", "pypi.python.org", "files.pythonhosted.org", "bootstrap.pypa.io", "www.python.org"),
    *("astral.sh", "releases.astral.sh", "install.python-poetry.org", "download.pytorch.org"),
    *("conda.anaconda.org", "repo.anaconda.com"),
    # JavaScript, and what pages load from public CDNs
    *("registry.npmjs.org", "registry.npmjs.com", "registry.yarnpkg.com", "repo.yarnpkg.com", "get.pnpm.io"),
    *("nodejs.org", "jsr.io", "npm.jsr.io", "deno.land", "dl.deno.land", "bun.sh", "binaries.prisma.sh"),
    *("unpkg.com", "cdn.jsdelivr.net", "cdnjs.cloudflare.com", "esm.sh", "cdn.tailwindcss.com"),
    *("fonts.googleapis.com", "fonts.gstatic.com"),
    # Rust and Go
    *("crates.io", "index.crates.io", "static.crates.io", "static.rust-lang.org", "sh.rustup.rs"),
    *("proxy.golang.org", "sum.golang.org", "go.dev", "golang.org", "dl.google.com"),
    # JVM
    *("repo.maven.apache.org", "repo1.maven.org", "maven.google.com", "repo.clojars.org", "repo.scala-sbt.org"),
    *("plugins.gradle.org", "plugins-artifacts.gradle.org", "services.gradle.org", "downloads.gradle.org"),
    # Other languages
    *("rubygems.org", "index.rubygems.org", "packagist.org", "repo.packagist.org", "getcomposer.org"),
    *("api.nuget.org", "globalcdn.nuget.org", "builds.dotnet.microsoft.com", "repo.hex.pm", "builds.hex.pm"),
    *("pub.dev", "hackage.haskell.org", "cran.r-project.org", "cloud.r-project.org", "cpan.metacpan.org"),
    *("cdn.cocoapods.org", "ziglang.org", "releases.hashicorp.com", "registry.terraform.io"),
    # Source
    *("github.com", "api.github.com", "codeload.github.com", "raw.githubusercontent.com"),
    *("objects.githubusercontent.com", "release-assets.githubusercontent.com"),
    *("gitlab.com", "bitbucket.org", "codeberg.org"),
    # Browsers. Chrome for Testing, and large modules of the Go proxy, are served from Google's storage.
    *("cdn.playwright.dev", "playwright.download.prss.microsoft.com", "download.cypress.io", "cdn.cypress.io"),
    *("storage.googleapis.com", "googlechromelabs.github.io", "archive.mozilla.org"),
)
