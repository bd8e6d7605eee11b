// As much of CANN's graph engine, GE, as torchair needs to hand over a graph and launch it. It
// saves what it is given in the working folder, and computes nothing. ge_probe.py stubs the rest.
#define _GLIBCXX_USE_CXX11_ABI 0  // as GE is built
#include <cstdarg>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <vector>

extern "C" {
long graphs_compiled, graphs_run, output_rows, output_columns, output_type;

// torchair words its errors with these.
int strcpy_s(char* to, size_t size, const char* from) { return snprintf(to, size, "%s", from) < 0; }
int vsnprintf_s(char* to, size_t size, size_t, const char* format, va_list values) {
    return vsnprintf(to, size, format, values);
}
}

// Most of GE's classes hold one shared pointer, which torchair's own code destroys.
namespace ge {
enum DataType : int {};
struct AscendString {
    AscendString(const char*);
    const char* GetString() const;
    bool operator<(const AscendString&) const;
    std::shared_ptr<std::string> text;
};
using Options = std::map<AscendString, AscendString>;
struct Shape {
    Shape(const std::vector<long>&);
    std::vector<long> GetDims() const;
    std::shared_ptr<std::vector<long>> sizes;
};
struct TensorDesc {
    TensorDesc();
    std::shared_ptr<void> state;
};
struct Tensor {
    Tensor();
    std::shared_ptr<void> state;
};
struct Operator {
    virtual ~Operator() = default;
    int GetAllIrAttrNamesAndTypes(Options&) const;
    std::shared_ptr<void> state;
};
struct OperatorFactory {
    static bool IsExistOp(const char*);
    static Operator CreateOperator(const char*, const char*);
};
struct Graph {
    Graph(const char*);
    int LoadFromSerializedModelArray(const void*, size_t);
    std::vector<void*> GetAllNodes() const;
    std::shared_ptr<void> state;
};
struct CompiledGraphSummary {
    bool IsStatic() const;
    int GetOutputShapes(std::vector<Shape>&) const;
    int GetOutputDtypes(std::vector<DataType>&) const;
};
struct Session {
    int AddGraph(unsigned, const Graph&, const Options&);
    int CompileGraph(unsigned);
    std::shared_ptr<CompiledGraphSummary> GetCompiledGraphSummary(unsigned);
    int RunGraphWithStreamAsync(unsigned, void*, const std::vector<Tensor>&, std::vector<Tensor>&);
};

AscendString::AscendString(const char* value) : text(std::make_shared<std::string>(value)) {}
const char* AscendString::GetString() const { return text ? text->c_str() : ""; }
bool AscendString::operator<(const AscendString& other) const {
    return strcmp(GetString(), other.GetString()) < 0;
}
Shape::Shape(const std::vector<long>& dims) : sizes(std::make_shared<std::vector<long>>(dims)) {}
std::vector<long> Shape::GetDims() const { return *sizes; }
TensorDesc::TensorDesc() {}
Tensor::Tensor() {}
std::string GEGetErrorMsg() { return "a call to GE failed"; }
AscendString GEGetWarningMsgV2() { return ""; }

// torchair asks whether this CANN knows an operator, and the attributes that it is given.
bool OperatorFactory::IsExistOp(const char*) { return true; }
Operator OperatorFactory::CreateOperator(const char*, const char*) { return {}; }
int Operator::GetAllIrAttrNamesAndTypes(Options& types) const {
    for (auto name : {"cache_mode", "epsilon", "mode"}) types.emplace(name, "");
    return 0;
}

Graph::Graph(const char*) {}
std::vector<void*> Graph::GetAllNodes() const { return {}; }
int Graph::LoadFromSerializedModelArray(const void* bytes, size_t size) {
    return !std::ofstream("graph.pb").write(static_cast<const char*>(bytes), size);
}

bool CompiledGraphSummary::IsStatic() const { return true; }
int CompiledGraphSummary::GetOutputShapes(std::vector<Shape>& shapes) const {
    shapes = {Shape({output_rows, output_columns})};
    return 0;
}
int CompiledGraphSummary::GetOutputDtypes(std::vector<DataType>& types) const {
    types = {DataType(output_type)};
    return 0;
}

int Session::AddGraph(unsigned, const Graph&, const Options& options) {
    std::ofstream file("options.txt");
    for (auto& [key, value] : options) file << key.GetString() << '=' << value.GetString() << '\n';
    return 0;
}
int Session::CompileGraph(unsigned) { return ++graphs_compiled, 0; }
std::shared_ptr<CompiledGraphSummary> Session::GetCompiledGraphSummary(unsigned) {
    return std::make_shared<CompiledGraphSummary>();
}
int Session::RunGraphWithStreamAsync(unsigned, void*, const std::vector<Tensor>&,
                                     std::vector<Tensor>&) {
    return ++graphs_run, 0;
}
}  // namespace ge
