"""Times every call of a process's t_* functions with Frida's native callbacks, until standard input ends."""

import sys

import frida

SCRIPT = """
const clock = Module.getGlobalExportByName("clock_gettime");
const probes = new CModule(`
    #include <gum/guminterceptor.h>
    extern int clock_gettime(int, long *);
    void onEnter(GumInvocationContext *call) { long now[2]; clock_gettime(1, now); }
    void onLeave(GumInvocationContext *call) { long now[2]; clock_gettime(1, now); }
`, { clock_gettime: clock });
for (const symbol of Process.mainModule.enumerateSymbols())
    if (symbol.name.startsWith("t_")) Interceptor.attach(symbol.address, probes);
"""


def main(pid: int) -> None:
    frida.attach(pid).create_script(SCRIPT).load()
    print("live", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(int(sys.argv[1]))
