// Shared by the simulated CANN libraries. src/vllm_cann/simulator/cann.py is the Python side.
#pragma once

#include <cstdint>
#include <initializer_list>

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr int kSuccess = 0, kNotSupported = 207000;

// Python writes these fields, so that frequent queries need no call into Python.
struct Stream {
    int64_t graph;        // being captured, or 0
    int64_t is_updating;  // inside a task update
};

// Counts one kernel, and notes its stream for the operator that is being dispatched.
int launch(Stream* stream);

// Calls the named method of the simulator's Python side.
int call_python(const char* call, std::initializer_list<int64_t> arguments);

// Like call_python, for a collective. It counts as a launch and belongs to no operator.
int launch_collective(Stream* stream, const char* call, std::initializer_list<int64_t> arguments);

int open_device();
bool is_hollow();

// Fails a call to a function that torch_npu links to, but that nothing here models.
int refuse(const char* name);
