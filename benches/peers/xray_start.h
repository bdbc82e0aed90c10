// Included ahead of a program that is built with -fxray-instrument: starts XRay's flight recorder.
int __xray_log_select_mode(const char *mode);
int __xray_log_init_mode(const char *mode, const char *configuration);
int __xray_patch(void);

__attribute__((constructor, xray_never_instrument)) static void start_xray(void) {
    enum { REGISTERED = 0, INITIALIZED = 2, PATCHED = 1 };
    if (__xray_log_select_mode("xray-fdr") != REGISTERED ||
        __xray_log_init_mode("xray-fdr", "func_duration_threshold_us=0:no_file_flush=true") != INITIALIZED ||
        __xray_patch() != PATCHED)
        __builtin_trap();
}
