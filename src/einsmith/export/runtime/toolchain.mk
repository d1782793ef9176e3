# Chooses the compiler, unless CC is set: this machine's own, a cross gcc, Android's NDK, or zig.

ifeq ($(OS),Windows_NT)
  HOST_SYSTEM := windows
  HOST_FAMILY := $(if $(filter ARM64,$(PROCESSOR_ARCHITECTURE)),aarch64,x86_64)
  PYTHON ?= python
else
  HOST_SYSTEM := $(if $(filter Darwin,$(shell uname -s)),macos,linux)
  HOST_FAMILY := $(subst arm64,aarch64,$(shell uname -m))
  PYTHON ?= python3
  installed = $(shell command -v $(1))
endif
SYSTEM = $(HOST_SYSTEM)
FAMILY := $(or $(FAMILY),$(HOST_FAMILY))
ZIG ?= $(PYTHON) -m ziglang

linux_TRIPLE = linux-gnu
android_TRIPLE = linux-musl
windows_TRIPLE = windows-gnu
macos_TRIPLE = macos
ifndef $(SYSTEM)_TRIPLE
  $(error SYSTEM must be linux, android, windows or macos, not $(SYSTEM))
endif

SHARED = lib$(NAME).$(if $(filter macos,$(SYSTEM)),dylib,so)
EXAMPLE = example
LOADER = -ldl
ifeq ($(SYSTEM),windows)
  SHARED = $(NAME).dll
  EXAMPLE = example.exe
  LOADER =
endif

NATIVE_CC := $(if $(filter $(HOST_SYSTEM)-$(HOST_FAMILY),$(SYSTEM)-$(FAMILY)),$(call installed,cc))
CROSS_GCC := $(if $(filter linux,$(SYSTEM)),$(call installed,$(FAMILY)-linux-gnu-gcc))
NDK := $(if $(filter android,$(SYSTEM)),$(wildcard $(ANDROID_NDK_HOME)/toolchains/llvm/prebuilt/*))

ifneq ($(origin CC),default)
else ifneq ($(NATIVE_CC),)
else ifneq ($(CROSS_GCC),)
  CC = $(FAMILY)-linux-gnu-gcc
  AR = $(FAMILY)-linux-gnu-ar
else ifneq ($(NDK),)
  CC = $(NDK)/bin/clang --target=$(FAMILY)-linux-android24
  AR = $(NDK)/bin/llvm-ar
else
  ifeq ($(shell $(ZIG) version),)
    $(error no compiler for $(FAMILY) $(SYSTEM): run `$(PYTHON) -m pip install ziglang`, or set CC)
  endif
  CC = $(ZIG) cc -target $(FAMILY)-$($(SYSTEM)_TRIPLE)
  AR = $(ZIG) ar
  # zig lacks Android's C library. It can make static programs, which need none, but no library
  # for an app to load.
  ifeq ($(SYSTEM),android)
    SHARED =
  endif
endif

IS_ZIG := $(and $(findstring zig,$(CC)),$(filter cc,$(CC)))
IS_CLANG := $(findstring clang,$(shell $(CC) --version))
