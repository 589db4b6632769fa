// A stand-in for the ways in which the threads of torch's ProcessGroupNCCL end a process.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <thread>

#ifdef WITH_C10  // torch's own exception and fatal log message
#include <c10/util/Exception.h>
#include <c10/util/Logging.h>
#endif

#define KEEP __attribute__((noinline))

namespace nccl {
static volatile int *volatile nowhere;

KEEP void rethrow(const std::string &message) {
    try {
        throw std::runtime_error(message);
    } catch (std::exception &error) {
        std::string text = "[Rank 0] Process group watchdog thread terminated with exception: ";
        text += error.what();
#ifdef WITH_C10
        c10::SourceLocation here{__func__, __FILE__, __LINE__};
        std::rethrow_exception(std::make_exception_ptr(c10::DistBackendError(here, text)));
#else
        std::rethrow_exception(std::make_exception_ptr(std::runtime_error(text)));
#endif
    }
}

KEEP void log_fatal(const std::string &message) {
#ifdef WITH_C10
    LOG(FATAL) << message;
#else
    std::string line = "[F ProcessGroupNCCL.cpp] " + message + "\n";
    fputs(line.c_str(), stderr);
    abort();
#endif
}

void end_process(std::string name, std::string way, std::string message) {
    if (!name.empty()) pthread_setname_np(pthread_self(), name.c_str());
    if (way == "rethrow") rethrow(message);
    if (way == "throw") throw std::runtime_error(message);
    if (way == "log") log_fatal(message);
    if (way == "segfault") *nowhere = 1;
    abort();
}
}  // namespace nccl

extern "C" void start_nccl_thread(const char *name, const char *way, const char *message) {
    std::thread(nccl::end_process, std::string(name), std::string(way), std::string(message)).detach();
}
